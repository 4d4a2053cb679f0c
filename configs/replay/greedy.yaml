# Greedy on a click log, with the same network and refit as PlugTS, at the rate that suits it best.
extends: plugts.yaml
algorithm: greedy
explorer:
  rule: greedy
refit:
  rate: 0.0007
