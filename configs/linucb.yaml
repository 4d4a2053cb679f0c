# LinUCB, whose alpha is the root of nu.
extends: lints.yaml
algorithm: linucb
nu: 0.1
explorer:
  rule: ucb
