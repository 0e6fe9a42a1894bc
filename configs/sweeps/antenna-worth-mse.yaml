# How many mirrors is an antenna worth? The error of one sum in one phase of I/Q, with known gains.
title: Antennas against mirrors, in MSE
task: sum
bench: ../benches/paper.yaml
seeds: 100
set:
  scheme.objective: mse
  scheme.packing: iq
  scheme.phases: 1
  bench.channel_knowledge: perfect
grid:
  bench.mirrors.count: [0, 1, 2, 3, 4, 6, 8]
  bench.mirrors.model: [independent, coupled]
  bench.antennas: [1, 2, 4]
plots:
  - {y: mse, x: bench.mirrors.count}
