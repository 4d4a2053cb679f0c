# Put after table4.yaml or table6.yaml, with --data.dir set to the folder of the Yahoo! R6B files.
# As in the paper, 2 October tunes and 3 to 16 October are reported.
datasets:
  Click log: null
  R6B: {data: {kind: log, path: "ydata-fp-td-clicks-v2_0.201110{0[3-9],1[0-6]}*"}}
tuning:
  data: {path: "ydata-fp-td-clicks-v2_0.20111002*"}
published:
  R6B:
    Greedy: 39632.0 ± 1122.4
    MC-Dropout: 47929.1 ± 476.6
    NeuralTS: 52235.1 ± 1809.3
    PlugTS-G-3: 52237.0 ± 602.9
    PlugTS-G-2: 52346.2 ± 660.4
    PlugTS: 52381.8 ± 540.2
    PlugTS-P: 53897.8 ± 1012.1
