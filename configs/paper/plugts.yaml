# PlugTS under the paper's classification protocol, as its appendix states it.
algorithm: paper-plugts
lambda: 0.01
nu: 0.001
data:
  preprocessing: paper
network:
  kind: blocks
  hidden: [100]
  start: torch
explorer:
  rule: thompson
  layers: 1
refit:
  batches: full
  steps: 100
  optimizer: sgd
  rate: 0.02  # the paper's 0.01 on the mean squared error, which is twice this library's objective
  decay_steps: null
  average: null
