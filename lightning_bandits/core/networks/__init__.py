"""Reward networks f(x; w), with every seed's weights side by side."""
