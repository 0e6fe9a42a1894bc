import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hil.schemes.uplink.interface import UplinkGrant
from hil.schemes.uplink.vote_symbols import VoteEncoder, VoteModulation
from hil.seeds import create_rng
from hil.updates import Dense


@pytest.mark.slow
@given(st.integers(1, 6), st.integers(1, 11), st.integers(0, 99))
def test_each_sign_selects_a_tone_at_an_angle_from_its_devices_stream(sender_count, length, seed):
    signs = np.random.default_rng(seed + 100).integers(-1, 2, (sender_count, length)).astype(np.float32)
    senders, weights = 3 * np.arange(sender_count), np.arange(1.0, sender_count + 1)
    grant = UplinkGrant("energy", senders, np.array([0]), np.ones((sender_count, 1), complex), VoteModulation(seed))
    vote_symbols = VoteEncoder(Dense(0.3 * signs, senders)).encode_updates(grant)
    rngs = [create_rng(seed, "vote angles", device) for device in senders]
    tones = np.sqrt(2) * np.exp(
        2j * np.pi / 256 * np.array([rng.integers(256, size=length, dtype=np.uint8) for rng in rngs])
    )
    expected = Dense(np.stack([tones * (signs > 0), tones * (signs < 0)], axis=-1).reshape(sender_count, -1), senders)
    np.testing.assert_allclose(vote_symbols.dense(), expected.rows, atol=2e-7)
    np.testing.assert_allclose(vote_symbols.mix(weights * 1j), expected.mix(weights * 1j), atol=1e-5)
    np.testing.assert_allclose(vote_symbols.mean_squares(), np.mean(signs != 0, axis=1), rtol=1e-6)
