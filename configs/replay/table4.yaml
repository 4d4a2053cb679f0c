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
datasets:
  Click log: {data: {kind: log, events: 2080000}}
# Every algorithm gets three trials of the setting that matters most to it.
tuning:
  rounds: 2000000
  seeds: 2
  grid: {nu: [0.15, 0.4, 1]}
  grids:
    Greedy: {lambda: [2, 5, 12]}
    MC-Dropout: {explorer.dropout: [0.02, 0.1, 0.3]}
    PlugTS-P: {nu: [150, 500, 1500]}
