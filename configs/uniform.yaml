# Uniformly random choices.
extends: epsilon-greedy.yaml
algorithm: uniform
network:
  hidden: []
explorer:
  epsilon: 1
refit:
  solver: off
