# How many mirrors is an antenna worth? Training in two weak cells, at equal air time and with the pilots paid for.
title: Antennas against mirrors, in accuracy
experiment: ../experiments/demo.yaml
bench: ../benches/cell.yaml
seeds: 10
set:
  rounds: null
  air_time_s: 6.1
  evaluate_every: 10
  data.labels_per_device: 2
  training.learning_rate: 0.05
grid:
  bench.max_power_dbm: [-20, -30]
  case:
    - {label: one antenna, bench.mirrors.count: 0}
    - {label: 4 independent mirrors, bench.mirrors.count: 4}
    - {label: 8 independent mirrors, bench.mirrors.count: 8}
    - {label: 4 coupled mirrors, bench.mirrors: {count: 4, model: coupled}}
    - {label: 8 coupled mirrors, bench.mirrors: {count: 8, model: coupled}}
    - {label: 2 antennas, bench.mirrors.count: 0, bench.antennas: 2}
    - {label: 4 antennas, bench.mirrors.count: 0, bench.antennas: 4}
    - {label: 4 antennas with zero forcing, bench.mirrors.count: 0, bench.antennas: 4, scheme: zero_forcing}
    - {label: exact sums, scheme: ideal}
