# Resolved by airsum 0.1.0, numpy 2.4.6, scipy 1.17.1, torch 2.14.1, torchvision 0.29.1, pyadi-iio 0.0.21, sionna-no-rt 2.2.0, python 3.11.7
seed: 0
rounds: 2
time_units: null
evaluate_every: 1
data:
  name: own:blobs
  root: /data
  download: false
  labels_per_device: null
  dirichlet_alpha: null
  test_samples: null
model: own:normalized
training:
  local_steps: 3
  batch_size: 10
  learning_rate: 0.1
  momentum: 0.0
  schedule: constant
  decay: 0.99
  server_step: 1.0
  devices_per_round: null
  device: cpu
scheme:
  kind: mirror
  states: best
  pilot_repeats: 4
  max_sounded_states: 256
  packing: real
  tolerance_db: -15.0
  phases: null
  solver: optimal
