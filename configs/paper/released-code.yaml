# Where the paper's released code departs from its appendix. Put it after another config:
#   python train.py --config paper/plugts.yaml --config paper/released-code.yaml
explorer:
  precision: diagonal    # for PlugTS-P, add --explorer.precision scalar
  timing: before         # Z is updated before the refit
  scale_by_lambda: true  # the variance has an extra factor lambda
refit:
  anchor: zero           # the weights decay towards zero
  penalty: 0.5           # by lambda / t beside the mean squared error, which is twice our objective
