"""Files, saved state, text for other programs, and the limits on input."""
