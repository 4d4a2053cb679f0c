# PlugTS-P with one number for all weights, as in the paper. Rebuilt from the window, it does not grow as items come and go.
extends: plugts.yaml
algorithm: plugts-p-scalar
nu: 1500
explorer:
  precision: scalar
  timing: rebuild
