# Broadband analog aggregation (Zhu, Wang and Huang): a larger scheduling radius adds data, but lowers the received SNR.
# The mean gain over a wide band follows the distance, so the best n of 48 devices are within about sqrt(n / 48) radii.
title: Broadband analog aggregation against the scheduling radius
experiment: ../experiments/demo.yaml
bench: ../benches/broadband.yaml
seeds: [10, 11, 12, 13]
set:
  model: logistic
  rounds: 30
  evaluate_every: 30
  scheme: {kind: truncated_inversion, threshold: 0.1, packing: iq}  # With `objective: mse`, runs at a low SNR diverge.
  training.scheduler: best_channel
  data.redraw: false
  bench.max_power: 3.0e-6  # The SNR at the cell's edge is -55 dB.
grid:
  case:
    - {label: exponent 3 with IID data, bench.path_loss_exponent: 3}
    - {label: exponent 6 with IID data, bench.path_loss_exponent: 6}
    - {label: exponent 3 with two labels, bench.path_loss_exponent: 3, data.labels_per_device: 2}
    - {label: exponent 6 with two labels, bench.path_loss_exponent: 6, data.labels_per_device: 2}
  training.devices_per_round: [1, 3, 12, 48]
plots:
  - {y: accuracy, x: training.devices_per_round}
  - {y: received_power, x: training.devices_per_round}
