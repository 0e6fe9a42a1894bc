# The latency of broadband analog aggregation and of orthogonal access (Zhu, Wang and Huang), at 10 dB at the cell's edge.
# In OFDMA, each of n devices puts its power into 1 / n of the band. That has the rate and the energy of time division
# at n times the power. These lines also get Shannon rates without fading, so they are a lower bound on its latency.
title: Latency of analog and orthogonal access
experiment: ../experiments/demo.yaml
bench: ../benches/broadband.yaml
seeds: 3
set: {rounds: 10, evaluate_every: 2}
grid:
  case:
    - {label: analog with 10 devices, bench.devices: 10, scheme: &analog {kind: truncated_inversion, threshold: 0.1, objective: mse, packing: real}}
    - {label: analog with 40 devices, bench.devices: 40, scheme: *analog}
    - {label: analog with 160 devices, bench.devices: 160, scheme: *analog}
    - label: OFDMA with 10 devices
      <<: &ofdma {scheme: {kind: orthogonal, coding: shannon, bits: 16}, bench.subcarriers: 1, bench.fading: none}
      bench.devices: 10
      bench.max_power: 100
    - {label: OFDMA with 40 devices, <<: *ofdma, bench.devices: 40, bench.max_power: 400}
    - {label: OFDMA with 160 devices, <<: *ofdma, bench.devices: 160, bench.max_power: 1600}
plots:
  - {y: accuracy, x: air_time_s}
