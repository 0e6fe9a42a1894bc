"""The device side depends only on its commands, its own rows, its transmitters' indices and the count."""

import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.phy.io.device.commands import (
    NO_SENDER,
    Correction,
    FrameCommand,
    PayloadFormat,
    PayloadSelection,
    PreambleCommand,
    SilenceCommand,
    ToneCommand,
)
from hil.phy.io.device.frame_transmitter import FrameTransmitter
from hil.phy.io.device.remote_rig import RemoteRig
from hil.phy.link import RadioLink
from hil.phy.waveform.frame import FRAME_SAMPLES, PAYLOAD_SYMBOLS, TONES
from hil.phy.waveform.spreading import Packer
from hil.updates import Dense
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench


class RecordingRadio(list):
    write = list.append


class SeparateComputers:
    """A `TransmitterGroup` in which each radio receives only its own rows and a serialized copy of its commands."""

    def __init__(self, radios):
        self.devices = [FrameTransmitter([radio], np.array([index]), len(radios)) for index, radio in enumerate(radios)]
        self.max_command_bytes = 0

    def load_payload(self, payload, payload_format):
        for index, device in enumerate(self.devices):
            row_mask = payload.senders % len(self.devices) == index
            device.load_payload(Dense(payload.dense()[row_mask], payload.senders[row_mask]), payload_format)

    wait_until_ready = FrameTransmitter.wait_until_ready
    is_frame_late = FrameTransmitter.is_frame_late
    find_unconfirmed_frame = FrameTransmitter.find_unconfirmed_frame

    def get_connection_ids(self):
        return np.concatenate([device.get_connection_ids() for device in self.devices])

    def set_end_indices(self, end_indices):
        for device, end_index in zip(self.devices, end_indices, strict=True):
            device.set_end_indices(end_index[None])

    def unload_payload(self):
        for device in self.devices:
            device.unload_payload()

    def transmit(self, command, transmitter_mask):
        for index in np.flatnonzero(transmitter_mask):
            message = pickle.dumps(command.select_rows(np.array([index])))
            self.max_command_bytes = max(self.max_command_bytes, len(message))
            self.devices[index].transmit(pickle.loads(message), np.array([True]))

    def tune_oscillators(self, offsets_hz, transmitter_mask):
        indices = np.flatnonzero(transmitter_mask)
        return np.ravel([self.devices[index].tune_oscillators(offsets_hz[[index]], [True]) for index in indices])

    def pop_underflow_flags(self):
        return np.concatenate([device.pop_underflow_flags() for device in self.devices])


def generate_commands(rng, transmitter_count):
    def generate_complex(*shape):
        return rng.standard_normal((transmitter_count, *shape, 2)).view(complex)[..., 0].astype(np.complex64)

    def generate_correction(is_sounding):
        angle_rad, angle_step_rad, delay_samples, delay_step = rng.uniform(-1, 1, (4, transmitter_count))
        return Correction(
            angle_rad=3 * angle_rad,
            angle_step_rad=1e-3 * angle_step_rad,
            delay_samples=50 * delay_samples,
            delay_step=1e-5 * delay_step,
            equalizer=generate_complex(len(TONES)),
            images=0.01 * generate_complex(),
            drive=0.5,
            is_sounding=is_sounding,
            is_fresh=False,
        )

    amplitudes, offsets = rng.uniform(0.01, 0.1, (2, transmitter_count))
    senders = np.where(rng.random(transmitter_count) < 0.8, np.arange(transmitter_count), NO_SENDER)
    selection = PayloadSelection(senders, generate_complex(), rng.permutation(len(PAYLOAD_SYMBOLS)))
    return [
        ToneCommand(amplitudes),
        PreambleCommand(int(rng.integers(1000)), amplitudes, offsets),
        FrameCommand(3, generate_correction(is_sounding=True)),
        FrameCommand(4, generate_correction(is_sounding=False)),
        FrameCommand(5, generate_correction(is_sounding=False), selection),
        SilenceCommand(),
    ]


@settings(max_examples=15)
@given(st.integers(1, 12), st.integers(0, 2**32 - 1))
def test_any_subset_of_transmitters_renders_the_same_samples_as_the_full_batch(transmitter_count, seed):
    rng = np.random.default_rng(seed)
    rows, commands = generate_rows(transmitter_count, 1000, seed), generate_commands(rng, transmitter_count)

    def render_streams(indices):
        radios = [RecordingRadio() for _ in indices]
        transmitter = FrameTransmitter(radios, indices, transmitter_count)
        transmitter.load_payload(Dense(rows[indices], indices), PayloadFormat("iq", 1000, seed, 1))
        for command in commands:
            transmitter.transmit(command.select_rows(indices), np.ones(len(indices), dtype=bool))
        return np.array([np.concatenate(radio)[: 6 * FRAME_SAMPLES] for radio in radios])

    subset_indices = rng.permutation(transmitter_count)[: rng.integers(1, transmitter_count + 1)]
    expected = render_streams(np.arange(transmitter_count))[subset_indices]
    assert expected[:, -FRAME_SAMPLES:].any(axis=1).all()
    np.testing.assert_allclose(render_streams(subset_indices), expected, atol=1e-6)


def test_one_computer_per_radio_gives_the_sum_of_one_host():
    bench = load_waveform_bench(devices=4, transmitters=3, clock="stock", mirrors={"count": 1})
    rows = generate_rows(4, 4000)
    with bench.open(0) as rig, RadioLink(rig, bench, 4) as link:
        expected = SumRunner(link)
        expected.run_round(rows)
    with bench.open(0) as rig:
        computers = SeparateComputers(rig.transmitters)
        with RadioLink(RemoteRig.from_rig(rig, computers), bench, 4) as link:
            actual = SumRunner(link)
            assert actual.run_round(rows) < -25
    np.testing.assert_allclose(actual.aggregate.estimate, expected.aggregate.estimate, atol=1e-3)
    assert actual.aggregate.cost.channel_uses == expected.aggregate.cost.channel_uses
    assert computers.max_command_bytes < 3000  # The samples of one frame take 32,768 bytes.


def test_packed_rows_are_released_after_a_burst(monkeypatch):
    pack, references = Packer.pack, []

    def pack_and_track(packer, row):
        symbols = pack(packer, row).copy()
        references.append(weakref.ref(symbols))
        return symbols

    monkeypatch.setattr(Packer, "pack", pack_and_track)
    bench = load_waveform_bench(devices=2, mirrors={"count": 0})
    with bench.open(0) as rig, RadioLink(rig, bench) as link:
        SumRunner(link).run_round(generate_rows(2, 1000))
        assert [reference() is None for reference in references] == [True, True]


@pytest.mark.parametrize("indices", [[0], [0, 0], [0, 3], [-1, 0], [0, 1, 2]])
def test_invalid_transmitter_indices_are_rejected(indices):
    with pytest.raises(ValueError, match="2 distinct values from 0 to 2"):
        FrameTransmitter([RecordingRadio(), RecordingRadio()], np.array(indices), 3)
