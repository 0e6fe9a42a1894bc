# The kinds of compression at equal air time, against no compression with the default and with more local steps.
# 0.15 s is three uncompressed rounds. `top_k` needs a digital uplink, which is charged Shannon rates here.
title: Compression at equal air time
experiment: ../experiments/demo.yaml
bench: ../benches/paper.yaml
seeds: 5
set: {rounds: null, air_time_s: 0.15, evaluate_every: 1}
grid:
  case:
    - {label: uncompressed}
    - {label: uncompressed with 30 local steps, training.local_steps: 30}
    - {label: auto, compression: auto}
    - {label: auto with 30 local steps, compression: auto, training.local_steps: 30}
    - {label: sketch, compression: {kind: sketch, values: 4000}}
    - {label: low rank, compression: {kind: low_rank, rank: 8}}
    - {label: random k, compression: {kind: random_k, values: 10000}}
    - {label: top k, compression: {kind: top_k, values: 300}, scheme: {kind: orthogonal, coding: shannon}}
plots:
  - {y: accuracy, x: air_time_s}
