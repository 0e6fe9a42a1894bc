# Li, Wang, Cai and Sun, "Dynamic Power Allocation in NOMA-Based Federated Learning System".
# The number of local iterations, taken as steps of SGD, with the dynamic allocation at 0.6 on the uncoded link.
title: NOMA paper, Fig. 7
experiment: ../experiments/noma.yaml
bench: ../benches/noma.yaml
seeds: 6
set:
  evaluate_every: 30
  data: {name: mnist, root: ../data, download: true, test_samples: 1000}
  scheme.coding: none
  bench.channel_knowledge: perfect
grid:
  training.local_steps: [5, 10, 15, 20, 25, 30]
plots:
  - {y: train_accuracy, x: round}
  - {y: train_accuracy, x: training.local_steps}
