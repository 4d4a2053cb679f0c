# LinUCB, whose alpha is the root of nu.
extends: lints.yaml
algorithm: linucb
relative_nu: 0.03
explorer:
  rule: ucb
