# NeuralTS: the gradient for all layers. Add --explorer.precision full where that fits.
extends: plugts.yaml
algorithm: neuralts
explorer:
  layers: all
  precision: diagonal
