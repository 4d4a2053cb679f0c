# PlugTS-P: one scalar in place of the matrix Z.
extends: plugts.yaml
algorithm: plugts-p
relative_nu: 0.03
explorer:
  precision: scalar
