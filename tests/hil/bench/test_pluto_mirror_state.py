"""The mirror state that a Pluto bench leaves and holds, and its radios' temperatures."""

import pytest

from hil.bench.opening import open_link
from mirror_controller import SerialBank
from tests.hil.bench.emulated_benches import create_bench

pytestmark = pytest.mark.needs("libiio0", "libsimavr-dev")


def test_closing_restores_mask_0_and_a_count_of_0_holds_it(airsum_emulate):
    emulator = airsum_emulate(devices=1, mirrors={"count": 2})
    with create_bench(emulator).open(0) as rig:
        rig.mirrors.apply(3)
        assert emulator.board.pins == 3
    assert emulator.board.pins == 0

    with SerialBank(emulator.board.port) as bank:
        bank.apply(2)
    with open_link(create_bench(emulator, {"mirrors.count": 0})) as link:
        assert (list(link.info.states), emulator.board.pins) == ([0], 0)


def test_link_reports_a_temperature_for_each_radio(airsum_emulate):
    with open_link(create_bench(airsum_emulate(devices=1))) as link:
        assert link.info.read_temperatures_c() == [35.0] * len(link.info.details["radios"])
