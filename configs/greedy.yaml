# Greedy: the same network and refit as PlugTS, with no exploration.
extends: plugts.yaml
algorithm: greedy
explorer:
  rule: greedy
