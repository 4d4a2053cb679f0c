# PlugTS-G-3 on a click log.
extends: plugts-g2.yaml
algorithm: plugts-g3
explorer:
  layers: 3
