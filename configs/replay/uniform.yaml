# Uniformly random choices on a click log.
extends: plugts.yaml
algorithm: uniform
explorer:
  rule: epsilon
  epsilon: 1
refit:
  solver: off
