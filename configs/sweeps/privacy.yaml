# Over the air, one noise protects all devices. With orthogonal access, each device needs that noise in its own slot.
title: Accuracy against epsilon and the number of devices
experiment: ../experiments/private.yaml
bench: ../benches/paper.yaml
seeds: 3
set:
  model: logistic
  evaluate_every: 50
  bench.mirrors.count: 2
grid:
  privacy.epsilon: [1, 2, 4, 8, 16]
  bench.devices: [20, 50, 200]
  scheme:
    - {label: over the air, kind: mirror}
    - {label: orthogonal, kind: tdma}
plots:
  - {y: accuracy, x: privacy.epsilon}
  - {y: accuracy, x: bench.devices}
