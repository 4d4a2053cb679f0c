# What forgetting is worth when the best arms change:  lightning-bandits compare --config drift.yaml
name: Drift
rounds: 3000
seeds: 4
baseline: PlugTS
algorithms:
  PlugTS: plugts.yaml
  Discount: {extends: plugts.yaml, explorer: {discount: 0.997}}
  Window: {extends: plugts.yaml, refit: {window: 300}}
  Both: {extends: plugts.yaml, explorer: {discount: 0.997}, refit: {window: 300}}
datasets:
  Gradual: {data: {name: drift, change: gradual, period: 1000, arms: 5, features: 5}}
  Sudden: {data: {name: drift, change: sudden, period: 1000, arms: 5, features: 5}}
