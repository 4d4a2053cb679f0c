"""Assembling runs and comparisons from their settings."""
