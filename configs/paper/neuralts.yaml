# NeuralTS under the paper's protocol.
extends: plugts.yaml
algorithm: paper-neuralts
explorer:
  layers: all
  precision: diagonal
