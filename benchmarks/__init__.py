"""Timings of the library beside plain baselines: `make bench`."""
