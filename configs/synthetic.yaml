# Streams with known expected rewards:  lightning-bandits compare --config synthetic.yaml
name: Synthetic streams
seeds: 8
baseline: Greedy
algorithms:
  Greedy: greedy.yaml
  Epsilon-greedy: epsilon-greedy.yaml
  SquareCB: squarecb.yaml
  LinUCB: linucb.yaml
  PlugTS: plugts.yaml
datasets:
  Wheel: {data: {name: wheel, delta: 0.9}}
  Quadratic: {data: {name: quadratic}}
# Every algorithm gets six trials.
tuning:
  rounds: 2000
  seeds: 8
  grid: {lambda: [0.1, 1], nu: [0.01, 1, 10]}
  grids:
    Greedy: {lambda: [0.1, 1], refit.rate: [0.003, 0.01, 0.1]}
    Epsilon-greedy: {lambda: [0.1, 1], explorer.epsilon: [0.002, 0.01, 0.05]}
    SquareCB: {lambda: [0.1, 1], explorer.greed: [1, 10, 100]}
