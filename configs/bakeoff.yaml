# The presets as they are, on every table of a folder and on the built-in streams:
#   lightning-bandits compare --config bakeoff.yaml --data.dir DIR
# A table's classes are in its column class, target or label, or in the one that --data.target names.
name: Bake-off
rounds: 3000
seeds: 4
baseline: Greedy
algorithms:
  Greedy: greedy.yaml
  PlugTS: plugts.yaml
  NeuralLinear: neurallinear.yaml
  Ensemble: ensemble.yaml
  LMC-TS: lmcts.yaml
tables: ["*", "bakeoff/*"]
datasets:
  Linear: {data: {name: linear}}
  Quadratic: {data: {name: quadratic}}
  Cosine: {data: {name: cosine}}
  Wheel: {data: {name: wheel}}
  Gradual drift: {data: {name: drift, change: gradual}}
  Sudden drift: {data: {name: drift, change: sudden}}
