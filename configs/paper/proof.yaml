# PlugTS on the network of the paper's proof, with its symmetric start.
extends: plugts.yaml
algorithm: paper-proof
network:
  kind: proof
refit:
  rate: 0.2
  rate_over_width: true
