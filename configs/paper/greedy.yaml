# Greedy under the paper's protocol.
extends: plugts.yaml
algorithm: paper-greedy
explorer:
  rule: greedy
