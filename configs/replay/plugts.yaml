# PlugTS on a click log, by replay. Without --data.path it plays a synthetic log.
algorithm: plugts
seeds: 1
loss: logistic
lambda: 5
nu: 0.6
data:
  kind: log
  partition: 80000
network:
  embedding: 6
  hidden: [16, 8]
  item_heads: true
  components: correlation
explorer:
  rule: thompson
  layers: 1
  precision: auto
refit:
  batches: pass
  batch_size: 4096
  rate: 0.002
  decay_steps: null
  average: null
  newton_steps: 2
