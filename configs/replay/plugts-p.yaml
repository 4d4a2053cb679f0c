# PlugTS-P on a click log. Rebuilt from the window, its variance does not shrink as items come and go.
extends: plugts.yaml
algorithm: plugts-p
nu: 500
explorer:
  precision: scalar
  timing: rebuild
