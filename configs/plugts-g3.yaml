# PlugTS-G-3: the last three layers of four.
extends: plugts-g2.yaml
algorithm: plugts-g3
explorer:
  layers: 3
