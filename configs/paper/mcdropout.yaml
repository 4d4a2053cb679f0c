# MC-Dropout under the paper's protocol.
extends: plugts.yaml
algorithm: paper-mcdropout
explorer:
  rule: dropout
