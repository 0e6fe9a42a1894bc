"""The parser returns a valid message or raises `ProtocolError`, whatever the bytes."""

import pickle
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from hil.errors import InputError
from hil.phy.io.device.commands import NO_SENDER, Correction, FrameCommand, FrameTiming, PayloadSelection
from hil.phy.waveform.frame import PAYLOAD_SYMBOLS, TONES
from hil.remote import messages
from hil.remote.codec import ProtocolError, decode_value, encode_value
from hil.remote.device_encoder import parse_round_settings
from hil.remote.device_radio import validate_tuning, validate_welcome
from hil.remote.device_settings import load_device_settings
from hil.remote.frame_message import pack_frames
from hil.remote.messages import FRAME_HEADER, decode_message, encode_message

ALL_TYPES = messages.DEVICE_MESSAGE_TYPES + messages.SERVER_MESSAGE_TYPES
EXAMPLES = [
    messages.Hello("bulk", "token", 3),
    messages.Ready({"serial": "1", "emulated": True}),
    messages.Status(1.5, 70, (68, 69), False),
    messages.Offer(1, None, 10, 2.0, b"form", b"attachment"),
    messages.Decline(1, "reason"),
    messages.Withdrawal(),
    messages.Reply(length=3, values=(1.0, 2.0)),
    messages.Leave(None),
    messages.PrivacyLoss(1.5, 1e-5),
    messages.Welcome(2, (915e6,), 1e6, 0.25),
    messages.Disconnect("timeout", "reason"),
    messages.Heartbeat(1.5),
    messages.Signal("preamble", 4096, 0.1, 7, -0.01),
    messages.Tune(915e6, -100.0, True),
    messages.Task(1, b"model"),
    messages.BeginRound(1, "{}"),
    messages.ApplyTransform(b"context"),
    messages.ReportStatistics(),
    messages.ReportSideInformation("range"),
    messages.EncodeBurst(b"grant"),
    messages.LoadPayload("iq", 1, 5, np.ones(1, np.float32)),
    messages.UnloadPayload(),
    messages.Outcome(1, True),
]


def generate_frame_command():
    rng = np.random.default_rng(0)
    equalizer = np.exp(2j * np.pi * rng.random((2, len(TONES)))).astype(np.complex64)
    equalizer[1] = 1
    correction = Correction(*rng.normal(size=(4, 2)), equalizer, np.array([0.25j, 0.5]), 0.5, False, False)
    selection = PayloadSelection(np.array([0, NO_SENDER]), np.array([0.5 - 1j, 0]), np.arange(len(PAYLOAD_SYMBOLS)))
    return FrameCommand(10**9, correction, selection, FrameTiming(10**9 - 7, 8))


ENCODED_EXAMPLES = [
    *map(encode_message, EXAMPLES),
    *(FRAME_HEADER + body for body in pack_frames(generate_frame_command(), [0, 1])),
]


def test_every_message_type_survives_a_round_trip():
    assert {type(message) for message in EXAMPLES} == set(ALL_TYPES) - {messages.Frame}
    assert [decode_message(encode_message(message), ALL_TYPES) for message in EXAMPLES] == EXAMPLES


def test_frame_carries_its_row_of_the_command():
    expected = generate_frame_command()
    first, second = (decode_message(data, ALL_TYPES).command for data in ENCODED_EXAMPLES[-2:])
    for index, actual in enumerate((first, second)):
        assert (actual.frame_number, actual.timing) == (expected.frame_number, expected.timing)
        for name in ("angle_rad", "angle_step_rad", "delay_samples", "delay_step", "images"):
            assert getattr(actual.correction, name) == getattr(expected.correction, name)[index]
        np.testing.assert_allclose(actual.correction.equalizer[0], expected.correction.equalizer[index], atol=5e-4)
    assert (first.selection.precoders, second.selection) == (0.5 - 1j, None)
    assert first.selection.symbol_indices.tolist() == expected.selection.symbol_indices.tolist()


def test_mutated_messages_are_valid_or_rejected():
    rng, accepted_count, attempt_count = np.random.default_rng(0), 0, 10_000
    for example_index in rng.integers(len(ENCODED_EXAMPLES), size=attempt_count):
        data = bytearray(ENCODED_EXAMPLES[example_index])
        start = int(rng.integers(len(data)))
        data[start : start + rng.integers(3)] = rng.bytes(int(rng.integers(3)))
        with suppress(ProtocolError):
            message = decode_message(bytes(data), ALL_TYPES)
            accepted_count += 1
            if isinstance(message, messages.Frame):
                assert np.isfinite(message.command.ideal_starts).all()
            else:
                encoded = encode_message(message)
                assert encode_message(decode_message(encoded, ALL_TYPES)) == encoded
    assert 0.05 < accepted_count / attempt_count < 0.5


ARRAY_EXTENSIONS = st.tuples(
    st.sampled_from(["<f4", "|O", "<U1", "|V4"]),
    st.lists(st.integers(-1, 2**63 - 1), max_size=3),
    st.binary(max_size=8),
).map(lambda fields: msgpack.ExtType(1, msgpack.packb(fields)))
PLAIN_VALUES = st.recursive(
    st.none() | st.floats() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary() | ARRAY_EXTENSIONS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=2),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.sampled_from([example for example in EXAMPLES if vars(example)]), st.data())
def test_field_of_any_type_is_valid_or_rejected(example, data):
    encoded = encode_message(example)
    fields = msgpack.unpackb(encoded[len(FRAME_HEADER) :])
    fields[data.draw(st.sampled_from(list(fields)))] = data.draw(PLAIN_VALUES)
    with suppress(ProtocolError):
        assert type(decode_message(encoded[: len(FRAME_HEADER)] + msgpack.packb(fields), ALL_TYPES)) is type(example)


@settings(max_examples=30)
@given(array_strategies.arrays(st.sampled_from(["?", ">i4", "u8", "f2", "f8", "c8"]), st.tuples(st.integers(0, 3))))
def test_arrays_keep_their_values(array):
    np.testing.assert_array_equal(decode_value(encode_value(array), np.ndarray), array)


@pytest.mark.parametrize("body", [pickle.dumps(EXAMPLES[0]), b"\x91" * 4000, b"\xdd\xff\xff\xff\xff"])
def test_pickles_deep_nesting_and_false_lengths_are_rejected(body):
    with pytest.raises(ProtocolError, match="malformed"):
        decode_message(ENCODED_EXAMPLES[0][: len(FRAME_HEADER)] + body, ALL_TYPES)


def test_server_may_name_only_the_allowed_imports():
    settings_json = '{"compression": {"kind": "mine:Compressor"}}'
    assert parse_round_settings(settings_json, ["mine:Compressor"]) == {"compression": {"kind": "mine:Compressor"}}
    with pytest.raises(InputError, match="allowed_imports"):
        parse_round_settings(settings_json, ["mine:Scheme"])


def test_server_cannot_leave_the_band_by_an_offset_or_a_sample_rate():
    raw_settings = {"server": "127.0.0.1:1", "key": "key", "radio": {"uri": "ip:127.0.0.1:1"}, "carriers_hz": [915e6]}
    device_settings, _ = load_device_settings(raw_settings | {"max_sample_rate_hz": 1e6})
    validate_tuning(device_settings, 1e6, 915e6, 45e3)
    with pytest.raises(InputError, match="offset of 1e\\+06 Hz"):
        validate_tuning(device_settings, 1e6, 915e6, 1e6)
    with pytest.raises(InputError, match="max_sample_rate_hz"):
        validate_welcome(device_settings, messages.Welcome(1, (915e6,), 2e6, 0.0))
