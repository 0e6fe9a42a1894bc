"""The SINR that each mode of the coded link needs, and the decoder's speed compared with Sionna's.

usage: python -m benchmarks.noma_modes [--blocks N]
"""

import argparse
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch

from hil.schemes.digital import blocks, ldpc
from hil.schemes.digital.modes import MODES, Mode

BLOCK_COUNT = 32
ITERATION_COUNT = 20
"""Sionna's default."""


def simulate_llrs(mode: Mode, codewords: np.ndarray, sinr_db: float, rng: np.random.Generator) -> np.ndarray:
    symbols = mode.modulate(codewords)
    noise_power = np.full(symbols.shape, 10 ** (-sinr_db / 10), dtype=np.float32)
    noise = rng.standard_normal((len(codewords), 2 * mode.symbols_per_block), dtype=np.float32).view(np.complex64)
    return mode.demodulate(symbols + noise * np.sqrt(noise_power / 2), np.ones_like(symbols), noise_power)


def check_decoding(llrs: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return whether each block of `llrs` decodes to its row of `bits`."""
    return ldpc.decode(llrs, lambda decoded_bits, rows: (decoded_bits == bits[rows]).all(axis=1))[1]


def find_threshold_db(mode: Mode, bits: np.ndarray, block_count: int, rng: np.random.Generator) -> float:
    """Return the lowest SINR at which `block_count` consecutive blocks decode.

    The search starts 0.3 dB below `mode.threshold_db` and rises in steps of 0.1 dB.
    """
    codewords, sinr_db = ldpc.encode(bits, mode.coded_bit_count), mode.threshold_db - 0.3
    while not all(
        check_decoding(simulate_llrs(mode, codewords, sinr_db, rng), bits).all()
        for _ in range(block_count // len(bits))
    ):
        sinr_db += 0.1
    return sinr_db


def time_decoder(decode: Callable[[], np.ndarray], bits: np.ndarray) -> float:
    """Return the bits per CPU second of the second call of `decode`, which must return `bits`."""
    for _ in range(2):
        start = time.process_time()
        decoded_bits = decode()
        cpu_s = time.process_time() - start
    assert np.array_equal(decoded_bits, bits)
    return bits.size / cpu_s


def compare_speed(mode: Mode, bits: np.ndarray, rng: np.random.Generator) -> None:
    """Time both sum-product decoders for the same LLRs and iteration count, then airsum's with its CRC stopping rule.

    Sionna has no stopping rule. It gets the faster of its two forms of the sum-product rule, on its default schedule.
    """
    from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

    llrs = simulate_llrs(mode, ldpc.encode(bits, mode.coded_bit_count), mode.threshold_db + 0.5, rng)
    encoder = LDPC5GEncoder(ldpc.INFO_BITS, mode.coded_bit_count, bg="bg2", device="cpu")
    sionna_decoders = [
        LDPC5GDecoder(encoder, cn_update=rule, num_iter=ITERATION_COUNT, device="cpu")
        for rule in ("boxplus", "boxplus-phi")
    ]
    logits = torch.from_numpy(-llrs)
    sionna_bps = max(time_decoder(lambda decoder=decoder: decoder(logits).numpy(), bits) for decoder in sionna_decoders)
    with patch.object(ldpc, "MAX_ITERATIONS", ITERATION_COUNT):
        fixed_bps = time_decoder(lambda: ldpc.decode(llrs, lambda _, rows: np.zeros(len(rows), bool))[0], bits)
    crc_bps = time_decoder(lambda: ldpc.decode(llrs, lambda decoded, rows: blocks.check_crc(decoded, 0, rows))[0], bits)
    print(
        f"code rate {ldpc.INFO_BITS / mode.coded_bit_count:.2f}, {ITERATION_COUNT} iterations: "
        f"{fixed_bps / 1e6:.2f} Mbit/s, {fixed_bps / sionna_bps:.1f} times Sionna's {sionna_bps / 1e6:.3f}; "
        f"stopping at a valid CRC: {crc_bps / 1e6:.2f} Mbit/s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=320, help="blocks in a row that must pass; 0 for speed alone")
    block_count = parser.parse_args().blocks
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    update = blocks.quantize(rng.standard_normal(BLOCK_COUNT * (blocks.VALUE_BITS // 8)), 8, rng)
    bits = blocks.pack_blocks(update, 0, np.arange(BLOCK_COUNT))
    for mode in MODES:
        if mode.symbols_per_block in (9600, 3840, 640):
            compare_speed(mode, bits, rng)
    for mode in MODES if block_count else ():
        efficiency, measured_db = (
            ldpc.INFO_BITS / mode.symbols_per_block,
            find_threshold_db(mode, bits, block_count, rng),
        )
        gap_db = measured_db - 10 * np.log10(2**efficiency - 1)
        print(f"{mode}: {efficiency:.3f} bit/symbol at {measured_db:.1f} dB, {gap_db:.1f} dB from capacity", flush=True)


if __name__ == "__main__":
    main()
