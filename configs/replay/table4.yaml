# The paper's Table 4:  lightning-bandits compare --config replay/table4.yaml
# It plays a synthetic log and tunes on another. For Yahoo! R6B, add  --config replay/r6b.yaml --data.dir DIR
name: Table 4
seeds: 8
baseline: Greedy
algorithms:
  Greedy: replay/greedy.yaml
  MC-Dropout: replay/mcdropout.yaml
  NeuralTS: replay/neuralts.yaml
  PlugTS: replay/plugts.yaml
  PlugTS-P: replay/plugts-p.yaml
  PlugTS-P, one number: replay/plugts-p-scalar.yaml
datasets:
  Click log: {data: {kind: log, events: 6080000}}
# Those that draw scores get three values of nu. The others have no such setting, and get more trials instead.
tuning:
  rounds: 6000000
  seeds: 2
  grid: {nu: [0.3, 0.6, 1.2]}
  grids:
    Greedy: {lambda: [2, 5, 12], refit.rate: [0.0007, 0.002, 0.005]}
    MC-Dropout: {explorer.dropout: [0.02, 0.1, 0.3], refit.rate: [0.002, 0.005]}
    PlugTS-P, one number: {nu: [500, 1500, 4500]}
