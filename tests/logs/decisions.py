"""A line of an agent's decision log."""

DECISION = {
    "format": 1,
    "id": 17,
    "time": 9.25,
    "candidates": ["a b", "c"],
    "item": "c",
    "propensity": 0.31,
    "reward": -2.5,
}
