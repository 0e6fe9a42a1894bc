# Where do mirrors help training? Each panel is the example cell with one change, and all runs have the same air time.
title: Mirrors in a cell
experiment: ../experiments/demo.yaml
bench: ../benches/cell.yaml
seeds: 12
set:
  rounds: null
  air_time_s: 6.1
  evaluate_every: 2
  data.labels_per_device: 2
  training.learning_rate: 0.05
grid:
  bench:
    - {label: 10 dBm, max_power_dbm: 10}
    - {label: -10 dBm, max_power_dbm: -10}
    - {label: -20 dBm, max_power_dbm: -20}
    - {label: -20 dBm with known gains, max_power_dbm: -20, channel_knowledge: perfect}
    - {label: -20 dBm with fading in each round, max_power_dbm: -20, fading: per_round}
    - {label: -10 dBm with 5 devices, max_power_dbm: -10, devices: 5}
  case:
    - {label: no mirrors, bench.mirrors.count: 0}
    - {label: 8 coupled mirrors, bench.mirrors.model: coupled}
    - {label: 8 independent mirrors, bench.mirrors.model: independent}
plots:
  - {y: accuracy, x: air_time_s}
