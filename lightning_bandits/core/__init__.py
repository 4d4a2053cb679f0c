"""The algorithm in plain PyTorch: networks, refits, precision matrices and the agent that joins them."""
