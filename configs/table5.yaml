# The paper's Table 5, with this library's recipe:  lightning-bandits compare --config table5.yaml
name: Table 5
seeds: 8
baseline: Greedy
algorithms:
  # The grid gives nu as a number, which leaves the rewards as they are. So that all play alike, these get one too.
  Greedy: {extends: greedy.yaml, nu: 0}
  MC-Dropout: {extends: mcdropout.yaml, nu: 0}
  NeuralTS: neuralts.yaml
  PlugTS: plugts.yaml
  PlugTS-P: plugts-p.yaml
datasets:
  MNIST: {data: {name: mnist}}
  Mushroom: {data: {name: mushroom}}
  Statlog: {data: {name: statlog}}
  Adult: {data: {name: adult}}
  Covertype: {data: {name: covertype}}
  Magic: {data: {name: magic}}
# Every algorithm gets six trials: two learning rates, and three values of its own setting.
tuning:
  rounds: 1000
  seeds: 4
  grid: {refit.rate: [0.004, 0.008], nu: [3e-4, 3e-3, 3e-2]}
  grids:
    Greedy: {refit.rate: [0.004, 0.008], lambda: [0.5, 1, 2]}
    MC-Dropout: {refit.rate: [0.004, 0.008], explorer.dropout: [0.02, 0.1, 0.2]}
    PlugTS-P: {refit.rate: [0.004, 0.008], nu: [3e-3, 3e-2, 3e-1]}
note: The published figures are for the paper's own protocol, on the whole of MNIST and Covertype and on 7,124 rounds of Mushroom.
published:
  MNIST:
    Greedy: 1885.9 ± 261.8
    MC-Dropout: 1537.8 ± 99.9
    NeuralTS: 1564.4 ± 218.2
    PlugTS: 1451.0 ± 58.2
    PlugTS-P: 1419.1 ± 45.8
  Mushroom:
    Greedy: 138.0 ± 31.2
    MC-Dropout: 122.5 ± 15.7
    NeuralTS: 119.1 ± 26.4
    PlugTS: 113.0 ± 21.4
    PlugTS-P: 107.4 ± 19.0
  Statlog:
    Greedy: 204.0 ± 32.0
    MC-Dropout: 180.9 ± 26.8
    NeuralTS: 179.1 ± 24.3
    PlugTS: 163.8 ± 41.9
    PlugTS-P: 150.8 ± 20.5
  Adult:
    Greedy: 2151.2 ± 5.6
    MC-Dropout: 2150.6 ± 7.3
    NeuralTS: 2138.8 ± 10.7
    PlugTS: 2140.4 ± 7.7
    PlugTS-P: 2136.6 ± 6.9
  Covertype:
    Greedy: 2955.0 ± 37.4
    MC-Dropout: 2941.8 ± 21.3
    NeuralTS: 2947.0 ± 55.9
    PlugTS: 2935.9 ± 47.0
    PlugTS-P: 2925.2 ± 41.2
  Magic:
    Greedy: 2002.1 ± 22.1
    MC-Dropout: 1995.5 ± 10.2
    NeuralTS: 1997.9 ± 17.6
    PlugTS: 1977.4 ± 23.2
    PlugTS-P: 1969.9 ± 23.9
