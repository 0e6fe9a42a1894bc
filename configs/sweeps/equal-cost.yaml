# Every scheme on the mirror paper's task and bench, with the same time to spend, on known and on estimated gains.
# One state taken at random is a receiver without mirrors. The digital schemes are charged Shannon rates, which no
# code reaches. NOMA's devices share one budget unless `total_power` says otherwise, and the report flags that.
title: All schemes at equal cost
experiment: ../experiments/mirror.yaml
bench: ../benches/paper.yaml
seeds: 12
set:
  rounds: null
  time_units: 150
  evaluate_every: 1
  data.test_samples: 400
grid:
  bench.channel_knowledge: [perfect, pilots]
  scheme:  # `<<` adds the paper's settings, which are not the defaults.
    - {label: error-free, kind: ideal, packing: real}
    - {label: truncated inversion, <<: &paper {objective: mse, packing: real, pilot_repeats: 4}, kind: truncated_inversion, threshold: 0.1}
    - {label: optimum without mirrors, <<: *paper, kind: mirror, phases: 1, states: random}
    - {label: 2 random states, <<: *paper, kind: mirror, phases: 2, states: random, solver: alternating}
    - {label: 1 chosen state, <<: *paper, kind: mirror, phases: 1}
    - {label: 2 chosen states, <<: *paper, kind: mirror, phases: 2}
    - {label: TDMA, <<: *paper, kind: tdma}
    - {label: majority vote, kind: majority_vote}
    - {label: orthogonal, kind: orthogonal, coding: shannon}
    - {label: NOMA, kind: noma, coding: shannon}
    - {label: NOMA with all budgets, kind: noma, coding: shannon, total_power: 400}
plots:
  - {y: accuracy, x: time_units}
