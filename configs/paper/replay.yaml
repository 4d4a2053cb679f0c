# Replay as the paper's code does it. Put it after a replay preset, and tune nu again:
#   python train.py --config replay/plugts.yaml --config paper/replay.yaml --nu 100
lambda: 1
data:
  preprocessing: paper
network:
  start: torch
  item_heads: false
explorer:
  precision: diagonal  # for PlugTS-P, add --explorer.precision scalar
  timing: rebuild
  dropout: 0.1
refit:
  batch_size: 64
  rate: 0.01
  restart: true
  newton_steps: 0
