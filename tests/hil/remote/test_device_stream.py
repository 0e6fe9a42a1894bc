"""A device's stream on a radio that transfers several blocks at once."""

import numpy as np
import pytest

from hil.phy.io.device.commands import Correction, FrameCommand, PayloadFormat, PayloadSelection
from hil.phy.io.device.frame_transmitter import FrameTransmitter
from hil.phy.waveform.frame import PAYLOAD_SYMBOLS, TONES
from hil.remote.device_stream import DeviceStream
from hil.remote.messages import Signal, Welcome
from hil.updates import Dense

pytestmark = pytest.mark.slow

ROW = np.random.default_rng(0).standard_normal(2000, dtype=np.float32)
PAYLOAD_FORMAT = PayloadFormat("real", len(ROW), spreading_seed=1, frame_count=1)


class BufferedRadio:
    def __init__(self, buffer_blocks):
        self.buffer_blocks, self.blocks = buffer_blocks, []

    def write(self, block):
        self.blocks.append(block)

    def count_missing_blocks(self):
        return self.buffer_blocks - len(self.blocks) % self.buffer_blocks

    def get_transferred_blocks(self):
        return self.blocks[: len(self.blocks) // self.buffer_blocks * self.buffer_blocks]


def create_command(frame_number, delay_samples):
    zero, equalizer = np.zeros(1), np.ones((1, len(TONES)), np.complex64)
    correction = Correction(zero, zero, zero + delay_samples, zero, equalizer, zero + 0j, 1.0, False, False)
    selection = PayloadSelection(np.zeros(1, int), np.ones(1, np.complex64), np.arange(len(PAYLOAD_SYMBOLS)))
    return FrameCommand(frame_number, correction, selection)


def open_stream(radio):
    """Return a stream whose first block, at the indices before 0, is silence."""
    stream = DeviceStream(radio, 0, Welcome(1, (915e6,), 1e6, 0.0), 4, radio.count_missing_blocks)
    stream.execute_signal(Signal("silence", -4096))
    return stream


@pytest.mark.parametrize("buffer_blocks", [1, 2, 6])
def test_deferred_rendering_transfers_the_same_blocks_after_each_command(buffer_blocks):
    actual, expected = BufferedRadio(buffer_blocks), BufferedRadio(buffer_blocks)
    stream, renderer = open_stream(actual), FrameTransmitter([expected], np.zeros(1, int), 1)
    expected.write(np.zeros(4096, np.complex64))
    stream.load_row(ROW, PAYLOAD_FORMAT)
    renderer.load_payload(Dense(ROW[None], np.zeros(1, int)), PAYLOAD_FORMAT)
    deferred_count = 0
    for frame_number in range(20):
        command = create_command(frame_number, 1.3 * frame_number - 20)  # The frames' ends cross a block boundary.
        stream.execute_frame(command, 0.0)
        renderer.transmit(command, np.ones(1, bool))
        np.testing.assert_array_equal(actual.get_transferred_blocks(), expected.get_transferred_blocks())
        deferred_count += len(actual.blocks) < len(expected.blocks)
    assert deferred_count >= 19 * (1 - 1 / buffer_blocks) - 1


def test_deferred_frame_without_its_payload_is_reported_with_its_confirmation():
    stream = open_stream(BufferedRadio(6))
    stream.execute_frame(create_command(0, -20), 0.0)
    assert (stream.confirmed_frame, stream.pop_late_frames()) == (0, (0,))
