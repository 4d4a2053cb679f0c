# NeuralUCB: one deviation above the mean. --explorer.rule ucb works with any of the feature maps.
extends: neuralts.yaml
algorithm: neuralucb
relative_nu: 0.01
explorer:
  rule: ucb
