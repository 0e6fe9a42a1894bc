"""The contract test suite for every `MirrorBank`.

    pytest --pyargs sim_backend.testing.mirror_contract --airsum-mirror-port /dev/ttyUSB0

For a bank of your own, subclass `MirrorBankContract` with a `bank` fixture, or give `--airsum-mirror-bench FILE`.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from mirror_controller import MirrorBank

ReadMask = Callable[[], int]


class MirrorBankContract:
    @pytest.fixture
    def read_mask(self, bank: MirrorBank) -> ReadMask:
        """A function that reads the mirror state back. Override it with the most direct reading of the outputs."""
        reader: ReadMask | None = getattr(bank, "read_mask", None)
        if reader is None:
            pytest.skip("the bank has no read_mask(), so its state cannot be checked")
        return reader

    def test_has_one_to_sixteen_mirrors(self, bank: MirrorBank) -> None:
        assert isinstance(bank, MirrorBank)
        assert bank.mirror_count in range(1, 17)

    def test_each_bit_switches_one_mirror(self, bank: MirrorBank, read_mask: ReadMask) -> None:
        all_on = (1 << bank.mirror_count) - 1
        for mirror_index in range(bank.mirror_count):
            for mask in (1 << mirror_index, all_on ^ 1 << mirror_index):
                bank.apply(mask)
                assert read_mask() == mask

    def test_holds_each_mask_when_apply_returns(self, bank: MirrorBank, read_mask: ReadMask) -> None:
        rng = random.Random(0)
        for mask in [0, (1 << bank.mirror_count) - 1, *(rng.getrandbits(bank.mirror_count) for _ in range(100))]:
            bank.apply(mask)
            assert read_mask() == mask

    def test_apply_is_idempotent(self, bank: MirrorBank, read_mask: ReadMask) -> None:
        for _ in range(3):
            bank.apply(1)
            assert read_mask() == 1

    def test_accepts_numpy_integers(self, bank: MirrorBank, read_mask: ReadMask) -> None:
        masks: list[Any] = [np.int64(1), np.uint8(0), np.uint16((1 << bank.mirror_count) - 1)]
        for mask in masks:
            bank.apply(mask)
            assert read_mask() == mask

    def test_rejects_invalid_masks(self, bank: MirrorBank) -> None:
        for mask in _list_invalid_masks(bank):
            with pytest.raises((ValueError, TypeError)):
                bank.apply(mask)

    def test_invalid_mask_leaves_state_unchanged_and_bank_usable(self, bank: MirrorBank, read_mask: ReadMask) -> None:
        bank.apply(1)
        for mask in _list_invalid_masks(bank):
            with pytest.raises((ValueError, TypeError)):
                bank.apply(mask)
            assert read_mask() == 1
        bank.apply(0)
        assert read_mask() == 0


def _list_invalid_masks(bank: MirrorBank) -> list[Any]:
    return [-2, 1 << bank.mirror_count, 1 << 64, 0.5, "0", None]


class TestConnectedBank(MirrorBankContract):
    @pytest.fixture
    def bank(self, airsum_connected_bank: MirrorBank) -> MirrorBank:
        return airsum_connected_bank
