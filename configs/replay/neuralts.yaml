# NeuralTS on a click log.
extends: plugts-g2.yaml
algorithm: neuralts
explorer:
  layers: all
