"""Converting a run's state in a checkpoint of format 1 or 2."""

from typing import Any

from hil.bench.settings import Bench
from hil.link import State
from hil.results.migrations.settings import FORMAT_1_SCHEME_DEFAULTS


def migrate_run_state(state: State, format_version: int, parameter_count: int, unchanged_bench: Bench | None) -> State:
    """Return `state` in the current format.

    Args:
        state: The checkpoint's `run` entry.
        format_version: The checkpoint's format.
        parameter_count: The number of trainable values of the model.
        unchanged_bench: The resumed run's bench, or None if its settings differ from the stored ones.
    """
    if format_version < 2:
        state = state | {
            "downlink_values": state["done"] * parameter_count,
            "learning": {"memories": {}, "buffers": {}, "weights": None},
        }
    if format_version < 3 and state["link"].keys() & {"loop", "sync", "syncs"}:
        from hil.results.migrations.radio_link import migrate_radio_link  # Loads the physical layer.

        state = state | {"link": migrate_radio_link(state["link"], unchanged_bench)}
    if format_version < 3:
        state = state | {"initial_score": None, "scheme": migrate_scheme_state(state["scheme"])}
    return state


def migrate_scheme_state(state: Any) -> Any:
    """Convert the state of every analog scheme in `state`, since a user's scheme may contain built-in ones."""
    if type(state) in (list, tuple):
        return type(state)(map(migrate_scheme_state, state))
    if not isinstance(state, dict):
        return state
    if state.keys() == {"channel", "restless"}:  # The scheme began in format 1, which stored only its CSI.
        # A scheme inside a user's scheme has no stored settings, so its state must carry the earlier defaults.
        defaults = {key: value for entry in FORMAT_1_SCHEME_DEFAULTS.values() for key, value in entry.items()}
        return {"csi": state, "objective": None, "default_settings": defaults}
    if state.keys() == {"csi", "objective"}:  # The noise controller restarts.
        csi = state["csi"] | {"devices": None, "archive": None} if "track" in state["csi"] else state["csi"]
        return {"csi": csi, "objective": None, "default_settings": {}}
    return {key: migrate_scheme_state(value) for key, value in state.items()}
