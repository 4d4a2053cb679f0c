# PlugTS-P: one scalar in place of the matrix Z.
extends: plugts.yaml
algorithm: plugts-p
nu: 0.03
explorer:
  precision: scalar
