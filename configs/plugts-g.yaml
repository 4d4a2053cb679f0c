# PlugTS-G: the features are the gradient for any layers that you name.
extends: plugts.yaml
algorithm: plugts-g
network:
  hidden: [100, 50]
explorer:
  layers: [hidden2, output]
  precision: diagonal
