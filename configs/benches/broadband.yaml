# A cell with 1,024 subcarriers. Distances are in cell radii, so max_power is the mean SNR at the edge.
backend: symbol
devices: 48
max_power: 10
power_constraint: average
bandwidth_hz: 1e7
subcarriers: 1024
delay_spread_s: 1e-6
fading: per_round
channel_knowledge: perfect
cell: {radius_m: 1, min_distance_m: 0.01}
path_loss_exponent: 3
