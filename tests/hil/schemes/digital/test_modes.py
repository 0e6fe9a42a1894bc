"""The code and the constellations. Sionna's own mapper, rate matching and decoder give the expected values."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from hil.schemes.digital import ldpc, qam
from hil.schemes.digital.modes import MODES, Mode


def generate_blocks(block_count):
    return np.random.default_rng(0).integers(0, 2, (block_count, ldpc.INFO_BITS), dtype=np.uint8)


def simulate_llrs(mode, bits, sinr_db):
    symbols = mode.modulate(ldpc.encode(bits, mode.coded_bit_count))
    gains, noise_power = np.full(symbols.shape, 3e-5 * np.exp(2j)), np.full(symbols.shape, 9e-10 / 10 ** (sinr_db / 10))
    noise = np.random.default_rng(1).standard_normal((*symbols.shape, 2)).view(complex)[..., 0]
    return mode.demodulate(gains * symbols + noise * np.sqrt(noise_power / 2), gains, noise_power)


def decode_and_verify(llrs, bits):
    decoded_bits, passed_mask = ldpc.decode(
        llrs, lambda candidate_bits, rows: (candidate_bits == bits[rows]).all(axis=1)
    )
    assert np.array_equal(decoded_bits[passed_mask], bits[passed_mask])
    return passed_mask


@pytest.mark.slow
@pytest.mark.parametrize("bits_per_symbol", [2, 4, 6, 8])
def test_constellations_are_those_of_5g(bits_per_symbol):
    from sionna.phy.mapping import Mapper

    labels = np.unpackbits(np.arange(2**bits_per_symbol, dtype=np.uint8)[:, None], axis=1)[:, -bits_per_symbol:]
    expected = Mapper("qam", bits_per_symbol, device="cpu")(torch.tensor(labels, dtype=torch.float32)).numpy().ravel()
    symbols = qam.modulate(labels.T)
    assert symbols == pytest.approx(expected, abs=1e-6)
    llrs = qam.demodulate(2j * symbols, np.full(len(symbols), 2j), np.ones(len(symbols)), bits_per_symbol)
    assert np.array_equal(llrs < 0, labels.T)


def test_qpsk_likelihoods_are_exact():
    from sionna.phy.mapping import Demapper

    received = np.array([0.3 - 1.2j, -0.1 + 0.4j], dtype=np.complex64)
    expected = -Demapper("app", "qam", 2, device="cpu")(torch.from_numpy(received), torch.tensor(0.7)).numpy()
    assert qam.demodulate(received, np.ones(2, complex), np.full(2, 0.7), 2).T.ravel() == pytest.approx(expected, 1e-4)


@pytest.mark.slow
def test_decodes_every_block_that_sionna_decodes_in_the_waterfall_region():
    from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

    mode, bits = Mode(2, 3200, 2.3), generate_blocks(40)
    encoder = LDPC5GEncoder(ldpc.INFO_BITS, mode.coded_bit_count, bg="bg2", device="cpu")
    assert np.array_equal(encoder(torch.from_numpy(bits).float()).numpy(), ldpc.encode(bits, mode.coded_bit_count))
    llrs = simulate_llrs(mode, bits, 1.9)
    sionna_passed_mask = (LDPC5GDecoder(encoder, device="cpu")(torch.from_numpy(-llrs)).numpy() == bits).all(axis=1)
    assert 0 < sionna_passed_mask.sum() < len(bits)
    assert decode_and_verify(llrs, bits)[sionna_passed_mask].all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: f"{mode.bits_per_symbol}x{mode.symbols_per_block}")
def test_a_mode_decodes_only_above_its_threshold(mode):
    bits = generate_blocks(6)
    assert decode_and_verify(simulate_llrs(mode, bits, mode.threshold_db + 0.2), bits).all()
    assert not decode_and_verify(simulate_llrs(mode, bits[:1], mode.threshold_db - 1.3), bits[:1]).any()


def test_faster_modes_need_more_sinr():
    assert (np.diff([mode.threshold_db for mode in MODES]) > 0).all()
    assert (np.diff([mode.symbols_per_block for mode in MODES]) < 0).all()


@pytest.mark.filterwarnings("error")
def test_saturated_and_zero_llrs_stay_finite():
    bits = generate_blocks(2)
    llrs = 1e12 * (1 - 2 * ldpc.encode(bits, 7680).astype(np.float32))
    llrs[1] = 0
    assert decode_and_verify(llrs, bits).tolist() == [True, False]


@pytest.mark.parametrize("coded_bits", [4200, 7680, 19_200])
def test_the_encoder_matches_sionna_at_every_length(coded_bits):
    from sionna.phy.fec.ldpc import LDPC5GEncoder

    bits, encoder = generate_blocks(11), LDPC5GEncoder(ldpc.INFO_BITS, ldpc.BUFFER_BITS, bg="bg2", device="cpu")
    expected = encoder(torch.from_numpy(bits).float()).numpy()
    assert np.array_equal(ldpc.encode(bits, coded_bits), expected[:, :coded_bits])
    assert np.array_equal(
        ldpc.encode(bits, ldpc.BUFFER_BITS + coded_bits)[:, ldpc.BUFFER_BITS :], expected[:, :coded_bits]
    )


@pytest.mark.slow
def test_a_coded_sum_imports_neither_sionna_nor_torch():
    script = """
import sys, numpy as np
from hil.experiments.summation import sum_vectors

sum_vectors(np.eye(2), {"backend": "symbol", "devices": 2}, overrides={"scheme.kind": "noma"})
assert not {"sionna", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
