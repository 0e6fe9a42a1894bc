# Do mirrors still help when the channel moves? A search among the states takes time, so its result ages too.
title: Accuracy against Doppler
experiment: ../experiments/demo.yaml
bench: ../benches/cell.yaml
seeds: 4
set:
  rounds: null
  air_time_s: 3
  evaluate_every: 20
  data.labels_per_device: 2
  training.learning_rate: 0.05
  bench.csi_delay_s: 0.001
grid:
  case:
    - {label: no mirrors, bench.mirrors.count: 0}
    - {label: 8 mirrors, bench.mirrors.count: 8}
  bench.doppler_hz: [0, 3, 30, 100, 300]
plots:
  - {y: accuracy, x: bench.doppler_hz}
