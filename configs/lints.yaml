# LinTS: Thompson sampling around exact ridge regression, with a model per arm on a table.
extends: plugts.yaml
algorithm: lints
relative_nu: 0.003
network:
  hidden: []
explorer:
  precision: full
refit:
  solver: ridge
