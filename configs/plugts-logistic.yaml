# PlugTS for rewards of 0 or 1. Scores are drawn on the logit.
extends: plugts.yaml
algorithm: plugts-logistic
loss: logistic
nu: 0.05
refit:
  rate: 0.01
