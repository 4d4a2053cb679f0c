# PlugTS-P under the paper's protocol.
extends: plugts.yaml
algorithm: paper-plugts-p
explorer:
  precision: scalar
