# Hamidi, Mehrabi, Khandani and Gündüz, "Over-the-Air Federated Learning Exploiting Channel Perturbation".
# The first six cases are the published curves. The paper does not give benchmark 1's threshold.
title: Mirror paper, Fig. 2b (L = 5)
experiment: ../experiments/mirror.yaml
bench: ../benches/paper.yaml
seeds: 1000
set:
  rounds: null
  time_units: 150
  data.labels_per_device: 5
  data.test_samples: 400  # Each seed draws its own, so the mean covers the whole test set.
  bench.channel_knowledge: perfect
grid:
  case:  # Each is scored about every ten time units. `<<` adds the paper's settings, which are not the defaults.
    - {label: error-free, evaluate_every: 5, scheme: {kind: ideal, packing: real}}
    - {label: benchmark 1 at 0.5, evaluate_every: 5, scheme: {<<: &paper {objective: mse, packing: real, pilot_repeats: 4}, kind: truncated_inversion, threshold: 0.5}}
    - {label: N = 2, evaluate_every: 3, scheme: {<<: *paper, kind: mirror, phases: 2, states: random, solver: alternating}}
    - {label: N = 3, evaluate_every: 3, scheme: {<<: *paper, kind: mirror, phases: 3, states: random, solver: alternating}}
    - {label: N = 4, evaluate_every: 2, scheme: {<<: *paper, kind: mirror, phases: 4, states: random, solver: alternating}}
    - {label: N = 5, evaluate_every: 2, scheme: {<<: *paper, kind: mirror, phases: 5, states: random, solver: alternating}}
    - {label: benchmark 1 at 0.1, seeds: 200, evaluate_every: 5, scheme: {<<: *paper, kind: truncated_inversion, threshold: 0.1}}
    - {label: benchmark 1 at 1.0, seeds: 200, evaluate_every: 5, scheme: {<<: *paper, kind: truncated_inversion, threshold: 1.0}}
    - {label: 1 chosen state, seeds: 200, evaluate_every: 5, scheme: {<<: *paper, kind: mirror, phases: 1, states: best}}
    - {label: 2 chosen states, seeds: 200, evaluate_every: 3, scheme: {<<: *paper, kind: mirror, phases: 2, states: best}}
plots:
  - {y: accuracy, x: time_units}
