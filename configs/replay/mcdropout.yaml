# MC-Dropout on a click log.
extends: plugts.yaml
algorithm: mcdropout
explorer:
  rule: dropout
  dropout: 0.3
  passes: 3
