# Physical radios in a flowgraph made from ../gnuradio/hardware.grc (Plutos) or usrp.grc.
# The carrier and the rate must be the flowgraph's.
backend: gnuradio
simulated: false
carrier_hz: 915e6
sample_rate_hz: 1e6
latency_s: 0.05
receiver: {address: "tcp://127.0.0.1:5600"}
transmitters:
  - {address: "tcp://127.0.0.1:5601"}
  - {address: "tcp://127.0.0.1:5602"}
  - {address: "tcp://127.0.0.1:5603"}
# mirrors: {count: 4, port: /dev/ttyUSB0}
