# Streams with known expected rewards:  lightning-bandits compare --config synthetic.yaml
name: Synthetic streams
seeds: 8
baseline: Greedy
algorithms:
  # The grid gives nu as a number, which leaves the rewards as they are. So that all play alike, these get one too.
  Greedy: {extends: greedy.yaml, nu: 0}
  Epsilon-greedy: {extends: epsilon-greedy.yaml, nu: 0}
  SquareCB: {extends: squarecb.yaml, nu: 0}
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
