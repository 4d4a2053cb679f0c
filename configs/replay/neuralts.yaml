# NeuralTS on a click log.
extends: plugts-g2.yaml
algorithm: neuralts
nu: 0.3
explorer:
  layers: all
