# PlugTS-P on a click log: no matrix, only a count for the shared weights and one for each item's own.
extends: plugts.yaml
algorithm: plugts-p
explorer:
  precision: counts
