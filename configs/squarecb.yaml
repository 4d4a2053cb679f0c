# SquareCB: a candidate's chance falls with its gap to the best.
extends: plugts.yaml
algorithm: squarecb
explorer:
  rule: squarecb
  greed: 100
