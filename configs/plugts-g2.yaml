# PlugTS-G-2: the last two layers of four.
extends: plugts-g.yaml
algorithm: plugts-g2
network:
  hidden: [100, 50, 50]
explorer:
  layers: 2
