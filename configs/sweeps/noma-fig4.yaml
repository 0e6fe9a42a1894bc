# Li, Wang, Cai and Sun, "Dynamic Power Allocation in NOMA-Based Federated Learning System".
# It does not say which allocation it compares with, so these are all three that it describes. The link is uncoded:
# with a code every update arrives whole, and no allocation changes the accuracy. The energy is its equation (13).
title: NOMA paper, Fig. 4
experiment: ../experiments/noma.yaml
bench: ../benches/noma.yaml
seeds: 20
set:
  evaluate_every: 30
  data: {name: mnist, root: ../data, download: true, test_samples: 1000}
  scheme.coding: none
  bench.channel_knowledge: perfect
grid:
  scheme.allocation: [dynamic, fixed, full_search, iterative]
plots:
  - {y: train_accuracy, x: round}
  - {y: shannon_energy, x: round, show: total, mean: geometric}  # One deep fade would decide an arithmetic mean.
