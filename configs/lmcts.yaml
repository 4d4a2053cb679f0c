# LMC-TS: Langevin steps draw the weights of PlugTS's network, and the choice is greedy.
extends: plugts.yaml
algorithm: lmcts
relative_nu: 0.1   # the temperature, 1 / beta
explorer:
  floor: 5   # as PlugTS has
  rule: greedy
refit:
  class_path: lightning_bandits.baselines.LangevinRefit
  optimizer: adam   # sgd gives the paper's plain steps, whose rate must be tuned to the data
  rate: 0.004
  steps: 2
  average: null
