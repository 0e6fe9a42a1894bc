import sys
from contextlib import suppress

import pytest

from hil.bench.mirrors import MirrorSettings
from hil.errors import InputError
from hil.settings import Source, parse_settings
from mirror_controller import BoardMismatchError, MirrorError, MirrorInputError
from sim_backend.mirror_board import SimulatedBoard

DRIVER_SOURCE = """
events = []

class Relays:
    mirror_count = 8
    def __init__(self, port, gain=1): events.append((port, gain))
    def apply(self, mask):
        if mask == 0xF: raise OSError("relay 3 is stuck")
        events.append(mask)
    def close(self): events.append("closed")

class ManagedRelays(Relays):
    def __enter__(self): return self
    def __exit__(self, *exception): events.append("exited")

class NoBank: ...
"""


@pytest.fixture
def settings_loader(tmp_path, monkeypatch):
    (tmp_path / "lab_relays.py").write_text(DRIVER_SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda **raw_settings: parse_settings(
        MirrorSettings, raw_settings, Source.from_path(tmp_path / "bench.yaml"), key_prefix="mirrors"
    )
    sys.modules.pop("lab_relays", None)


@pytest.mark.needs("gcc", "libsimavr-dev")
def test_opens_the_serial_board(settings_loader):
    with (
        SimulatedBoard() as board,
        settings_loader(count=4, port=board.port, board_id="sim", inverted=[1]).open() as bank,
    ):
        bank.apply(0b1001)
        assert (bank.mirror_count, board.pins) == (4, 0b1011)


@pytest.mark.parametrize(("class_name", "exit_event"), [("Relays", "closed"), ("ManagedRelays", "exited")])
def test_custom_driver_receives_options_and_inverted_mask_and_is_closed(settings_loader, class_name, exit_event):
    with settings_loader(
        count=4, driver=f"lab_relays:{class_name}", port="COM3", options={"gain": 2}, inverted=[0]
    ).open() as bank:
        bank.apply(0b0110)
        with pytest.raises(MirrorInputError):
            bank.apply(0b10000)
        with pytest.raises(MirrorError, match="relay 3 is stuck"):
            bank.apply(0b1110)
    assert sys.modules["lab_relays"].events == [("COM3", 2), 0b0111, exit_event]


@pytest.mark.parametrize(
    ("raw_settings", "error", "message"),
    [
        ({"driver": "lab_relays:Absent"}, InputError, "cannot import"),
        ({"driver": "lab_relays:events"}, InputError, "not a callable"),
        ({"driver": "lab_relays:Relays"}, InputError, "missing a required argument: 'port'"),
        ({"driver": "lab_relays:NoBank"}, InputError, "is not a MirrorBank"),
        ({"driver": "lab_relays:Relays", "port": "COM3", "count": 9}, BoardMismatchError, "drives 8 mirrors"),
    ],
)
def test_incompatible_driver_is_rejected(settings_loader, raw_settings, error, message):
    with pytest.raises(error, match=message), settings_loader(**{"count": 4, **raw_settings}).open():
        pass


@pytest.mark.parametrize(
    ("raw_settings", "message"),
    [
        ({}, "set port, such as"),
        ({"port": "p", "count": 17}, "mirrors.count"),
        ({"port": "p", "inverted": [4]}, "mirrors are 0 to 3"),
        ({"port": "p", "inverted": [True, False]}, "mirrors.inverted"),
        ({"port": "p", "inverted": [0, 1, 0, 0]}, "has a duplicate"),
        ({"port": "p", "board_id": "a-b"}, "mirrors.board_id"),
        ({"port": "p", "options": {"a": 1}}, "requires a custom driver"),
        ({"driver": "lab.Relays"}, "module:Class"),
        ({"driver": "lab:Relays", "board_id": "a"}, "under options"),
    ],
)
def test_invalid_settings_raise_input_error(settings_loader, raw_settings, message):
    with pytest.raises(InputError, match=message):
        settings_loader(**{"count": 4, **raw_settings})


def test_dumped_settings_reload_from_another_directory(settings_loader, tmp_path):
    settings = settings_loader(count=4, driver="lab_relays:Relays", inverted=[2])
    assert (
        parse_settings(MirrorSettings, settings.model_dump(mode="json"), Source.from_path(tmp_path / "run" / "b.yaml"))
        == settings
    )


@pytest.mark.parametrize(("count", "expected_masks"), [(4, [0b0110, 0b0100]), (0, [0b0100])])
def test_a_run_leaves_mask_0_even_after_an_error(settings_loader, count, expected_masks):
    settings = settings_loader(count=count, driver="lab_relays:Relays", port="COM3", inverted=[2])
    with suppress(KeyboardInterrupt), settings.open_for_run() as bank:
        assert (bank is None) == (count == 0)
        if bank:
            bank.apply(0b0010)
        raise KeyboardInterrupt
    assert sys.modules["lab_relays"].events == [("COM3", 1), *expected_masks, "closed"]


def test_a_count_of_0_needs_no_board(settings_loader):
    with settings_loader(count=0).open_for_run() as bank:
        assert bank is None
