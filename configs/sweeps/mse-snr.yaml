# The error of one sum, with no training. Packed on I and Q, a value sees all the noise, as in the mirror paper's (5).
title: MSE against SNR, with two phases
task: sum
bench: ../benches/paper.yaml
seeds: 100
set:
  scheme.objective: mse
  scheme.phases: 2
  scheme.packing: iq
  scheme.pilot_repeats: 4
  bench.channel_knowledge: perfect
grid:
  bench.max_power: [1, 3, 10, 30, 100, 300, 1000]  # The noise power is 1.
  scheme:
    - {label: Algorithm 1, kind: mirror, states: random, solver: alternating}
    - {label: optimum, kind: mirror, states: random}
    - {label: optimum on chosen states, kind: mirror, states: best}
