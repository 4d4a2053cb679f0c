# MC-Dropout on a click log.
extends: plugts.yaml
algorithm: mcdropout
explorer:
  rule: dropout
  dropout: 0.1
  passes: 3
