# Greedy on a click log, with the same network and refit as PlugTS.
extends: plugts.yaml
algorithm: greedy
explorer:
  rule: greedy
