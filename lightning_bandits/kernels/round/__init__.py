"""The kernel of a round."""
