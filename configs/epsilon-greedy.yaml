# Greedy, except for a share epsilon of uniformly random choices.
extends: plugts.yaml
algorithm: epsilon-greedy
explorer:
  rule: epsilon
  epsilon: 0.002
