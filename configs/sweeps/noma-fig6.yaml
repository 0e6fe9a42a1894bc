# Li, Wang, Cai and Sun, "Dynamic Power Allocation in NOMA-Based Federated Learning System".
# The exponent of the dynamic allocation, on the uncoded link. The energy is the paper's equation (13).
title: NOMA paper, Fig. 6
experiment: ../experiments/noma.yaml
bench: ../benches/noma.yaml
seeds: 12
set:
  evaluate_every: 30
  data: {name: mnist, root: ../data, download: true, test_samples: 1000}
  scheme.coding: none
  bench.channel_knowledge: perfect
grid:
  scheme.exponent: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
plots:
  - {y: train_accuracy, x: scheme.exponent}
  - {y: shannon_energy, x: scheme.exponent, show: total, mean: geometric}
