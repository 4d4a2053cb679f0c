"""Solvers for w = argmin sum of losses + lambda |w - w_1|^2 / 2."""
