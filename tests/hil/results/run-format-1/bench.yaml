# Resolved by airsum 0.1.0, numpy 2.4.6, scipy 1.17.1, torch 2.14.1, torchvision 0.29.1, pyadi-iio 0.0.21, sionna-no-rt 2.2.0, python 3.11.7
devices: 3
mirrors:
  count: 2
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
backend: symbol
max_power: 20.0
noise_power: 1.0
bandwidth_hz: 1000000.0
channel_knowledge: pilots
