"""Sends a tone from GNU Radio's PlutoSDR sink to its source.

Run it under the system's Python, with the arguments SINK_URI SOURCE_URI RATE_HZ OUTPUT_PATH.
"""

import os
import sys
import time

from gnuradio import analog, blocks, gr, iio

sink_uri, source_uri, rate_hz, output_path = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]

sink = iio.fmcomms2_sink_fc32(sink_uri, [True, True], 16384, False)
sink.set_len_tag_key("")
sink.set_bandwidth(20_000_000)
sink.set_frequency(915_000_000)
sink.set_samplerate(rate_hz)
sink.set_attenuation(0, 20.0)
sink.set_filter_params("Auto", "", 0, 0)

source = iio.fmcomms2_source_fc32(source_uri, [True, True], 16384)
source.set_len_tag_key("packet_len")
source.set_frequency(915_000_000)
source.set_samplerate(rate_hz)
source.set_gain_mode(0, "manual")
source.set_gain(0, 30)
source.set_quadrature(True)
source.set_rfdc(True)
source.set_bbdc(True)
source.set_filter_params("Auto", "", 0, 0)

tx_flowgraph = gr.top_block()
tx_flowgraph.connect(analog.sig_source_c(rate_hz, analog.GR_COS_WAVE, rate_hz / 8, 0.5), sink)
tx_flowgraph.start()
while sink.nitems_read(0) < 4 * 16384:
    time.sleep(0.01)

rx_flowgraph, file = gr.top_block(), blocks.file_sink(gr.sizeof_gr_complex, output_path)
rx_flowgraph.connect(source, blocks.head(gr.sizeof_gr_complex, 16 * 16384), file)
rx_flowgraph.run()
file.close()
sys.stdout.flush()
os._exit(0)  # After so short a run, the blocks' destructors would deadlock on their status threads.
