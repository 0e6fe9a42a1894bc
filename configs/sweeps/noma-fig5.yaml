# Li, Wang, Cai and Sun, "Dynamic Power Allocation in NOMA-Based Federated Learning System".
# Each user's bit error rate with uncoded QPSK and hard cancellation, over 1,000 fades. Devices 0, 1 and 2 are 100,
# 150 and 200 m away.
title: NOMA paper, Fig. 5
task: sum
length: 400
bench: ../benches/noma.yaml
seeds: 50
set:
  rounds: 20
  scheme: {kind: noma, coding: none}
  bench.channel_knowledge: perfect
grid:
  scheme.allocation: [dynamic, fixed]
  bench.max_power: [1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1]
plots:
  - {y: raw_ber, x: bench.max_power, show: each_device}
