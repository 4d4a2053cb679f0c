"""Environments offer rounds and turn choices into feedback."""
