# What forgetting is worth when the best arms change:  lightning-bandits compare --config drift.yaml
name: Drift
rounds: 6000
seeds: 8
baseline: PlugTS
algorithms:
  PlugTS: plugts.yaml
  Discount: {extends: plugts.yaml, explorer: {discount: 0.998}}
  Window: {extends: plugts.yaml, refit: {window: 500}}
  Both: {extends: plugts.yaml, explorer: {discount: 0.998}, refit: {window: 500}}
datasets:
  Gradual: {data: {name: drift, change: gradual}}
  Sudden: {data: {name: drift, change: sudden}}
