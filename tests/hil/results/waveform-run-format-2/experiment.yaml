# Resolved by airsum 0.2.0, numpy 2.6.0, scipy 1.18.1, torch 2.16.0, torchvision 0.29.2, pyadi-iio 0.0.21, python 3.14.8
seed: 0
rounds: 2
time_units: null
air_time_s: null
evaluate_every: 2
max_skipped_rounds: 20
data:
  name: own:blobs
  root: /data
  download: false
  labels_per_device: null
  dirichlet_alpha: null
  shards_per_device: null
  test_samples: null
  redraw: true
model: own:normalized
training:
  algorithm:
    kind: fedavg
  loss: cross_entropy
  local_steps: 3
  local_epochs: null
  batch_size: 10
  learning_rate: 0.1
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  schedule: constant
  decay: 0.99
  server_step: 1.0
  devices_per_round: null
  device_dropout: 0.0
  downlink_snr_db: null
  device: cpu
scheme:
  kind: mirror
  states: best
  max_sounded_states: 256
  objective: learning
  packing: auto
  pilot_repeats: auto
  tolerance_db: -15.0
  phases: auto
  solver: optimal
