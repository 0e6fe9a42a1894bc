"""The server side of every built-in scheme needs only serialized messages, and each device only its own row."""

import io
import pickle
from dataclasses import is_dataclass, replace

import numpy as np
import pytest

from hil.errors import AirsumError
from hil.link import Burst, select_pilots
from hil.schemes.digital import slot_receiver
from hil.schemes.registry import BUILT_IN_SCHEMES, make_scheme
from hil.seeds import create_rng
from hil.updates import Dense, UpdateStatistics
from sim_backend.symbol import SymbolBench, SymbolLink

SENDERS, WEIGHTS = np.array([3, 0, 2]), np.array([0.5, 0.2, 0.3])
ROWS = np.random.default_rng(0).standard_normal((3, 1201)) * [[1], [0.5], [2]]
SCORES = {"raw_ber", "wrong_vote_share"}


class PlainDataUnpickler(pickle.Unpickler):
    """Accepts only NumPy data and the schemes' dataclasses, so a message cannot contain a callback or a payload."""

    def find_class(self, module, name):
        loaded = super().find_class(module, name)
        is_message = is_dataclass(loaded) and module.startswith("hil.") and not hasattr(loaded, "each_row")
        if not (is_message or module.startswith("numpy")):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return loaded


def transfer_message(message):
    return PlainDataUnpickler(io.BytesIO(pickle.dumps(message))).load()


class SerializedUplink:
    """An `Uplink` that serializes every message. Each device has its own scheme instance, and encodes one row."""

    def __init__(self, link, scheme_settings, rows):
        self.info, self.senders, self.length = link.info, SENDERS, rows.shape[1]
        self._link = link
        self._encoders = {
            device: make_scheme(scheme_settings).create_encoder(Dense(row[None], np.array([device])))
            for device, row in zip(SENDERS, rows, strict=True)
        }

    def get_sender_name(self, device):
        return self._link.sender_name(device)

    def collect_statistics(self, row_mask=None):
        devices = SENDERS if row_mask is None else SENDERS[row_mask]
        replies = [transfer_message(self._encoders[device].compute_statistics()) for device in devices]
        return UpdateStatistics(*np.concatenate([[reply.means, reply.variances] for reply in replies], axis=1))

    def estimate_channel(self, states, repeat_count, device_indices):
        with select_pilots(self._link, device_indices):
            return self._link.sound(states, repeat_count)

    def request_burst(self, grant, combiner=None, beams=None, scaling=None):
        rows = [self._encoders[device].encode_updates(transfer_message(grant)).dense() for device in grant.senders]
        payload = Dense(np.concatenate(rows), grant.senders)
        return self._link.send(Burst(grant.kind, payload, grant.states, grant.precoders, combiner, scaling, beams))

    def request_side_information(self, request):
        encoders = self._encoders.values()
        return [transfer_message(encoder.encode_side_information(transfer_message(request)))[0] for encoder in encoders]

    def request_exact_sum(self, weights):
        encoders = self._encoders.values()
        return sum(encoder.compute_exact_sum(weights[[row]]) for row, encoder in enumerate(encoders))

    def report_decisions(self, decisions):
        transfer_message(decisions)


def create_link(**overrides):
    settings = {"backend": "symbol", "devices": 4, "noise_power": 0.05, "mirrors": {"count": 2}} | overrides
    link = SymbolLink(SymbolBench(**settings), seed=0)
    link.begin_round(1)
    return link


def run_both_uplinks(scheme_settings, rows=ROWS, **bench_settings):
    """Return the aggregates of one round in one process, and over a `SerializedUplink`."""
    local_result = make_scheme(scheme_settings).aggregate(
        Dense(rows, SENDERS), WEIGHTS, create_link(**bench_settings), create_rng(0, "scheme")
    )
    uplink = SerializedUplink(create_link(**bench_settings), scheme_settings, rows)
    return local_result, make_scheme(scheme_settings).estimate_mean(uplink, WEIGHTS, create_rng(0, "scheme"))


def assert_same_result(expected, actual):
    np.testing.assert_allclose(actual.estimate, expected.estimate, atol=1e-4)
    assert actual.cost.channel_uses == pytest.approx(expected.cost.channel_uses)
    assert actual.cost.energy == pytest.approx(expected.cost.energy, rel=1e-5)
    assert (actual.fault, actual.side_information_bytes) == (expected.fault, expected.side_information_bytes)
    assert actual.metrics.keys() - SCORES == expected.metrics.keys() - SCORES


@pytest.mark.parametrize(
    "scheme_settings",
    [
        *({"kind": kind} for kind in BUILT_IN_SCHEMES),
        {"kind": "majority_vote", "repeats": 2},
        {"kind": "noma", "coding": "ldpc"},
        {"kind": "orthogonal", "coding": "ldpc"},
        {"kind": "noma", "coding": "shannon"},
        {"kind": "noma", "coding": "none", "bits": 3},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_devices_that_encode_one_row_from_serialized_grants_give_the_local_result(scheme_settings, monkeypatch):
    monkeypatch.setattr(slot_receiver, "MAX_BURST_SYMBOLS", 1001)  # Several bursts for each update.
    expected, actual = run_both_uplinks(scheme_settings)
    assert_same_result(expected, actual)
    assert np.corrcoef(actual.estimate, WEIGHTS @ ROWS)[0, 1] > 0.4


@pytest.mark.parametrize("kind", ["mirror", "zero_forcing"])
def test_beams_and_a_common_offset_need_no_other_devices_row(kind):
    assert_same_result(*run_both_uplinks({"kind": kind}, ROWS + 1000, antennas=2))


def test_an_undelivered_update_is_known_only_by_its_statistics():
    expected, actual = run_both_uplinks({"kind": "noma", "deadline_s": 0.1}, max_power=[20, 20, 1e-4, 20])
    assert actual.participants < len(SENDERS)
    assert_same_result(expected, actual)


@pytest.mark.parametrize(
    "scheme_settings",
    [*({"kind": kind} for kind in ("mirror", "majority_vote", "digital_sum")), {"kind": "noma", "coding": "ldpc"}],
    ids=str,
)
def test_the_estimate_depends_on_the_updates_only_through_the_channel_and_their_statistics(scheme_settings):
    """The rows are reversed, which keeps their statistics, while the link repeats the original rows' receptions."""
    recording_link, replaying_link, receptions = create_link(), create_link(), []
    send = recording_link.send

    def record_reception(burst):
        reception = send(burst)
        receptions.append(replace(reception, values=reception.values.copy()))
        return reception

    recording_link.send, replaying_link.send = record_reception, lambda burst: receptions.pop(0)
    expected, actual = (
        make_scheme(scheme_settings).aggregate(Dense(rows, SENDERS), WEIGHTS, link, create_rng(0, "scheme"))
        for rows, link in [(ROWS, recording_link), (ROWS[:, ::-1], replaying_link)]
    )
    np.testing.assert_allclose(actual.estimate, expected.estimate, atol=1e-6)


@pytest.mark.parametrize("kind", [kind for kind in BUILT_IN_SCHEMES if kind != "ideal"])
def test_only_the_ideal_schemes_devices_provide_an_exact_sum(kind):
    with pytest.raises(AirsumError, match="provides no exact sum"):
        make_scheme({"kind": kind}).create_encoder(Dense(ROWS, SENDERS)).compute_exact_sum(WEIGHTS)


@pytest.mark.parametrize("kind", ["mirror", "majority_vote"])
def test_the_devices_of_an_over_the_air_scheme_reject_requests_for_side_information(kind):
    with pytest.raises(AirsumError, match="provides no side information"):
        make_scheme({"kind": kind}).create_encoder(Dense(ROWS, SENDERS)).encode_side_information("levels")


def test_the_serialized_uplink_rejects_a_message_that_contains_updates():
    with pytest.raises(pickle.UnpicklingError, match="Dense is not plain data"):
        transfer_message(Dense(ROWS, SENDERS))
