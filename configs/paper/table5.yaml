# Table 5 under the paper's own protocol. It takes days on a laptop; table5.yaml takes minutes.
extends: ../table5.yaml
name: Table 5 by the paper's protocol
algorithms:
  Greedy: paper/greedy.yaml
  MC-Dropout: paper/mcdropout.yaml
  NeuralTS: paper/neuralts.yaml
  PlugTS: paper/plugts.yaml
  PlugTS-P: paper/plugts-p.yaml
datasets:
  Mushroom: {rounds: 7124}
tuning:
  grid: {lambda: [1, 0.1, 0.01], nu: [1e-3, 1e-4, 1e-5], refit.rate: [0.02]}
  grids:
    PlugTS-P: {lambda: [1, 0.1, 0.01], nu: [1e-3, 1e-4, 1e-5], refit.rate: [0.02]}
    Greedy: {lambda: [1, 0.1, 0.01], refit.rate: [0.02]}
    MC-Dropout: {lambda: [1, 0.1, 0.01], explorer.dropout: [0.1], refit.rate: [0.02]}
