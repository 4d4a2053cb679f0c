# PlugTS-G-2 on a click log.
extends: plugts.yaml
algorithm: plugts-g2
explorer:
  layers: 2
  precision: diagonal
