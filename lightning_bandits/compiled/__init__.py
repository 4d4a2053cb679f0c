"""Replay's inner loops on a CPU, compiled by Numba. Only `agent` and `refit` can be imported without it."""
