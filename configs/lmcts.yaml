# LMC-TS: Langevin steps draw the weights of PlugTS's network, and the choice is greedy.
extends: plugts.yaml
algorithm: lmcts
nu: 0.003   # the temperature, 1 / beta
explorer:
  rule: greedy
refit:
  class_path: lightning_bandits.baselines.LangevinRefit
  optimizer: sgd
  rate: 0.2
  steps: 5
  decay_steps: null
  average: null
