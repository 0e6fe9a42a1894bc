"""Converting the state of a link of radios in a checkpoint of format 1 or 2."""

import numpy as np

from hil.arrays import compute_power
from hil.bench.settings import Bench
from hil.link import State
from hil.phy.estimation.interference import InterferenceDetector
from hil.phy.estimation.iq_imbalance import ImageEstimator
from hil.radios.settings import RadioSettings
from hil.serialization import to_stored


def migrate_radio_link(state: State, unchanged_bench: Bench | None) -> State:
    """Return the link's state in the current format. `unchanged_bench` is None if the bench's settings changed."""
    if "loop" in state:
        state = _migrate_format_1(state, unchanged_bench)
    return _migrate_format_2(state) if state.keys() & {"sync", "syncs"} else state


def _migrate_format_2(state: State) -> State:
    """Format 2 stored a copy of the streams and of the log with each carrier's synchronizer."""
    synchronizers = state["syncs"] if "syncs" in state else [state["sync"]]
    streams = synchronizers[0]["streams"]
    queues = [{"end_index": end_index, "buffered_samples": samples} for end_index, samples in streams["outlets"]]
    return {
        "epoch": state["epoch"],
        "world": state["world"],
        "streams": {
            "frames_read": streams["frames_read"],
            "tuned_hz": streams["tuned_hz"],
            "end_indices": np.array([queue["end_index"] for queue in queues], dtype=np.int64),
            "transmitters": {"queues": queues},
        },
        "switcher": streams["switcher"],
        "log": synchronizers[0]["log"],
        "carriers": [
            {"estimates": entry["known"], "synchronizer": {"absent": entry["absent"], "lock": entry["lock"]}}
            for entry in synchronizers
        ],
        "carrier_index": state.get("carrier", 0),
        "reported_absent": state["known_absent"],
        "beamformer": state.get("steering"),
    }


def _migrate_format_1(state: State, unchanged_bench: Bench | None) -> State:
    """Return `state` in format 2. Format 1 stored no settings with it, so only an unchanged bench keeps its lock."""
    loop_state = state["loop"]
    migrated = {"epoch": loop_state["epoch"]}
    if "world" not in state:
        return migrated
    if not isinstance(unchanged_bench, RadioSettings):
        return migrated | {"world": state["world"] | {"settings": None}}
    return migrated | {
        "world": state["world"] | {"settings": unchanged_bench.model_dump_json()},
        "sync": _migrate_synchronizer(loop_state, unchanged_bench),
        "known_absent": np.zeros_like(loop_state["heard"]),
    }


def _migrate_synchronizer(loop_state: State, settings: RadioSettings) -> State:
    """Return the synchronizer's state. Quantities that format 1 did not measure are initialized as unknown."""
    transmitter_count = len(loop_state["heard"])
    zeros = np.zeros(transmitter_count)
    responses = [
        [
            state,
            {
                "tones": response["tones"],
                "reference_gains": response["promised"],
                "angle_variance_rad2": response["angle_variance_rad2"],
                "size_variance": zeros,
                "echo_power": zeros,
                "seen_s": response["seen_s"] or 0.0,
                "trusted": response["seen_s"] is not None,
            },
        ]
        for state, response in loop_state["responses"]
    ]
    channel = {
        "responses": responses,
        "mean_powers": sum(compute_power(entry["tones"]).mean(-1) / len(responses) for _, entry in responses) + zeros,
        "stepped": np.zeros(transmitter_count, dtype=bool),
        "drifts": zeros,
        "drift_samples": 0,
        "epoch": loop_state["epoch"],
        "reference_state": loop_state["home"],
    }
    has_no_snr_target = settings.target_snr_db is None and loop_state["levels"]["snr_ceiling"] == 1
    has_same_latency = loop_state["frames_written"] == loop_state["frames_read"] + settings.lead_blocks
    lock = {name: loop_state[name] for name in ("tracker", "frames_written", "missing_frames", "last_tracked")} | {
        "present": loop_state["heard"],
        "in_flight": [
            [frame_number, correction | {"images": zeros + 0j}] for frame_number, correction in loop_state["in_flight"]
        ],
    }
    return {
        "streams": {name: loop_state[name] for name in ("frames_read", "tuned_hz", "outlets")}
        | {"switcher": {"dwells": loop_state["visits"], "guards": loop_state["guards"], "calm_switches": None}},
        "known": {
            "channel": channel,
            "levels": loop_state["levels"] | ({} if has_no_snr_target else {"snr_ceiling": None}),
            "oscillators": loop_state["oscillators"],
            "images": to_stored(ImageEstimator.from_prior(transmitter_count)),
            "background": to_stored(InterferenceDetector()),
        },
        "log": {"relocks": loop_state["log"]["relocks"], "underflows": loop_state["underflows"]},
        "absent": ~loop_state["heard"],
        "lock": lock if loop_state["tracker"] and has_same_latency else None,
    }
