# Resolved by airsum 0.1.0, numpy 2.4.6, scipy 1.17.1, torch 2.14.1, torchvision 0.29.1, pyadi-iio 0.0.21, sionna-no-rt 2.2.0, python 3.11.7
faults: []
carrier_hz: 915000000.0
sample_rate_hz: 1000000.0
latency_s: 0.02
target_snr_db: null
mirror_guard_s: 0.012
backend: waveform
devices: 2
mirrors:
  count: 1
  model: independent
  dead: []
  shorted: []
rician_factor: 0.0
distances_m: null
path_loss_exponent: 3.0
fading: static
coherence_rounds: 100.0
survey: null
survey_placements: null
transmitters: null
snr_db: 35.0
clock: stock
impairments:
  random_start: true
  converters: true
  leakage_dbc: -45.0
  image_dbc: -45.0
  phase_jitter_deg: 0.5
  delay_spread_s: 5.0e-08
  path_wander_deg: 1.0
  mirror_jitter_s: 0.003
training_s: 0.05
