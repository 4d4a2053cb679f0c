# MC-Dropout: dropout stays on when scoring.
extends: plugts.yaml
algorithm: mcdropout
explorer:
  rule: dropout
  dropout: 0.1
  passes: 3
