# Three transmitters through GNU Radio's Channel Model blocks. Start ../gnuradio/channel.grc first.
backend: gnuradio
simulated: true
carrier_hz: 915e6
sample_rate_hz: 1e6
receiver: {address: "tcp://127.0.0.1:5600"}
transmitters:
  - {address: "tcp://127.0.0.1:5601"}
  - {address: "tcp://127.0.0.1:5602"}
  - {address: "tcp://127.0.0.1:5603"}
