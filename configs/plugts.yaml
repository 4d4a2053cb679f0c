# PlugTS: Thompson sampling with the uncertainty of the network's last layer.
# `python train.py --help` explains every setting; those left out keep their defaults.
algorithm: plugts
seeds: 8
loss: squared
lambda: 1     # the prior precision, and the pull towards the starting weights
nu: auto      # a score's variance is nu phi' Z^-1 phi; auto learns the rewards' scale
relative_nu: 0.003   # nu, where a low reward is 0 and a high one 1
network:
  hidden: [100]
explorer:
  rule: thompson
  layers: 1         # the last layer only
  precision: auto   # full, unless it would be very large
refit:
  rate: 0.006
  batch_size: 64
