# PlugTS-P with one number for all weights, as in the paper. Rebuilt from the window, its variance does not shrink.
extends: plugts.yaml
algorithm: plugts-p-scalar
nu: 1500
explorer:
  precision: scalar
  timing: rebuild
