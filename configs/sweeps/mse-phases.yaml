# The error of one sum, with no training. Packed on I and Q, a value sees all the noise, as in the mirror paper's (5).
title: MSE against phases
task: sum
bench: ../benches/paper.yaml
seeds: 100
set:
  scheme.objective: mse
  scheme.packing: iq
  scheme.pilot_repeats: 4
  bench.channel_knowledge: perfect
grid:
  scheme.phases: [1, 2, 3, 4, 5, 8]
  scheme:
    - {label: Algorithm 1, kind: mirror, states: random, solver: alternating}
    - {label: optimum, kind: mirror, states: random}
    - {label: optimum on chosen states, kind: mirror, states: best}
