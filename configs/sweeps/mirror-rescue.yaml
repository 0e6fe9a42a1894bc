# Does switching mirrors rescue a faded device? Each seed is one placement of the antennas.
#   simulated:  airsum sweep mirror-rescue.yaml --out rescue
#   on radios:  airsum sweep mirror-rescue.yaml --out rescue --bench pluto.yaml --move ask
title: Mirrors against a fade
task: sum
length: 8000
bench: ../benches/waveform.yaml
seeds: 12
fade_depths: true
set: {rounds: 3}
grid:
  scheme:
    - {label: fixed state, kind: mirror, states: [0]}  # The control: every mirror stays off.
    - {label: one chosen state, kind: mirror, states: best, phases: 1}
    - {label: two chosen states, kind: mirror, states: best, phases: 2}
