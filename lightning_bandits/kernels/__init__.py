"""Replay's inner loops on a CPU, compiled by Numba. `agent`, `refit` and `model` load it only once it is needed."""
