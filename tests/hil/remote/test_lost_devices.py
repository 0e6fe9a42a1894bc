"""A device that is lost within a round. The expected values are those of one host with exact sums, without it."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import airsum
from hil.learning.federation import Federation
from hil.learning.settings import DataSettings, TrainingSettings
from hil.remote import messages
from hil.remote.fleet import Fleet
from hil.remote.server import DeviceServer
from hil.remote.training.device_trainer import DeviceTrainer
from tests.hil.remote.support import TIMEOUT_S, DeviceThreads, compute_nmse_db, create_settings, get_results

pytestmark = [pytest.mark.needs("libiio0"), pytest.mark.usefixtures("long_timeouts")]

SCHEME = {"objective": "mse", "packing": "real"}
WEIGHTS = [1, 2, 3]


def schedule_kill(device, moment):
    """End the session of `device` without a `Leave`, as `kill -9` does. It then rejoins, as a restarted process does.

    Args:
        device: A `hil.remote.device.Device`.
        moment: The type of the request that the device leaves unanswered, or the number of its last payload frame.
    """
    with device._changed:
        session = device._changed.wait_for(lambda: device._ready_session, TIMEOUT_S)
    handle_message, execute_frame, frame_numbers = session._on_bulk_message, session.stream.execute_frame, count(1)

    def kill_session():
        session._bulk.send = lambda *_: None
        session.end()

    def handle_and_kill(session, message):
        if type(message) is moment:
            kill_session()
        if type(message) is not moment or moment is not messages.Outcome:
            handle_message(session, message)

    def execute_and_kill(command, *arguments):
        execute_frame(command, *arguments)
        if command.selection and next(frame_numbers) == moment:
            kill_session()

    session._on_bulk_message, session.stream.execute_frame = handle_and_kill, execute_and_kill


def wait_for_sessions(air, devices):
    with (server := air._fleet._server).changed:
        assert server.changed.wait_for(lambda: all(map(server.get_ready_session, range(len(devices)))), TIMEOUT_S)


@pytest.mark.parametrize(
    ("keys", "shape", "moments"),
    [
        ({"scheme": SCHEME}, (20_000,), [messages.BeginRound, messages.LoadPayload, 5]),
        ({"scheme": SCHEME, "compression": "low_rank"}, (300, 300), [messages.ApplyTransform, 1]),
        ({"scheme": "orthogonal"}, (400,), [messages.EncodeBurst]),
    ],
    ids=["analog", "error feedback", "digital"],
)
def test_mean_is_that_of_the_remaining_devices(airsum_emulate, tmp_path, keys, shape, moments):
    """The last round has all devices, so it includes any residual that the lost device has wrongly committed."""
    server, device_settings = create_settings(airsum_emulate(devices=3, clock="measured"), tmp_path)
    rng, exact_bench = np.random.default_rng(0), {"backend": "symbol", "devices": 3}
    with (
        airsum.connect(exact_bench, **keys | {"scheme": "ideal"}) as exact_air,
        airsum.connect(server, **keys) as air,
        DeviceThreads() as threads,
    ):
        devices = threads.join_all(device_settings)
        for moment in [*moments, None]:
            wait_for_sessions(air, devices)
            schedule_kill(devices[1]._device, moment)
            updates, senders = list(rng.standard_normal((3, *shape), np.float32)), [0, 2] if moment else [0, 1, 2]
            futures = threads.send_all(devices, updates, WEIGHTS)
            actual, record = air.receive_mean(), air.rounds[-1]
            expected = exact_air.mean([updates[index] for index in senders], np.take(WEIGHTS, senders), senders)
            assert compute_nmse_db(actual, expected) < -20, moment
            assert get_results(futures) == [True, not moment, True]
            assert record.get("absent_devices") == ([1] if moment else None)
            assert record["participants"] == len(senders)
            assert len(record["device_energy"]) == len(record["snr_db"]) == 3


def test_silent_device_is_named_after_the_timeout_and_the_others_send_again(airsum_emulate, tmp_path, monkeypatch):
    """A cut link closes no connection, so the link loses the radio before the server loses the session."""
    wait_for_status = DeviceServer.wait_for_status

    def wait_with_expired_timeout(server, sessions):
        server.sessions[1].received_s = -np.inf
        wait_for_status(server, sessions)

    monkeypatch.setattr(DeviceServer, "_mark_closed_sessions", lambda server: server._monitor.pop_events())
    monkeypatch.setattr(DeviceServer, "wait_for_status", wait_with_expired_timeout)
    server, device_settings = create_settings(airsum_emulate(clock="measured"), tmp_path)
    updates = np.random.default_rng(0).standard_normal((2, 20_000))
    with airsum.connect(server, scheme=SCHEME) as air, DeviceThreads() as threads:
        devices = threads.join_all(device_settings)
        monkeypatch.setattr("hil.remote.device.RETRY_INTERVAL_S", TIMEOUT_S)
        schedule_kill(devices[1]._device, 3)
        threads.send_all(devices, updates)
        assert compute_nmse_db(air.receive_mean(), updates[0]) < -25
    assert air.rounds[-1]["fault"].startswith("device 1 was left out: it sent nothing for")
    assert air.rounds[-1]["arriving_weight"] == pytest.approx([2, 0], abs=0.05)
    assert air.rounds[-1]["resends"] >= 1


def create_samples(sample_count):
    labels = np.arange(sample_count) % 4
    inputs = np.random.default_rng(sample_count).normal(size=(sample_count, 400)) + np.repeat(np.eye(4), 100, 1)[labels]
    return inputs.astype(np.float32), labels


def test_training_continues_with_the_state_of_the_used_devices(airsum_emulate, tmp_path, monkeypatch, caplog):
    """In round 3 the device is lost after its burst, so it is used but never receives the outcome."""
    moments = {1: messages.ReportStatistics, 2: 1, 3: messages.Outcome}
    data = {"name": ([create_samples(sample_count) for sample_count in (20, 30, 50)], create_samples(12))}
    training = {"algorithm": "scaffold", "learning_rate": 0.002, "batch_size": "all"}
    server, device_settings = create_settings(airsum_emulate(devices=3, clock="measured"), tmp_path)

    monkeypatch.setattr("hil.learning.algorithms.scaffold.compute_decay", lambda *_: 1.0)  # As over exact sums.
    monkeypatch.setattr(Fleet, "_is_awaited", lambda *_: True)  # Each round waits until the device has rejoined.

    def serve_tasks(settings):
        with airsum.join(settings) as joined_device:
            device = joined_device._device
            trainer = DeviceTrainer(device, "logistic", DataSettings(**data), tmp_path / str(device.index))
            while task := device.receive_task():
                if device.index == 1:
                    schedule_kill(device, moments.get(task.round_index))
                trainer.execute_task(task)

    with DeviceThreads() as threads:
        futures = [threads.executor.submit(serve_tasks, settings) for settings in device_settings]
        experiment = {"rounds": 4, "model": "logistic", "data": data, "training": training, "scheme": SCHEME}
        result = airsum.run(experiment, bench=server)
        get_results(futures)
    assert result.table.participants.tolist() == [2, 2, 3, 3]
    assert "has no state" not in caplog.text
    one_host = Federation("logistic", DataSettings(**data), TrainingSettings(**training), 3, 0, Path())
    initial = torch.nn.utils.parameters_to_vector(one_host.model.parameters()).detach().numpy()
    for round_index, senders in enumerate([[0, 2], [0, 2], [0, 1, 2], [0, 1, 2]], start=1):
        contribution = one_host.train(round_index, training["learning_rate"], np.array(senders))
        one_host.apply(contribution.updates.mix(contribution.weights), contribution)
    actual, expected = (
        torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy() - initial
        for model in (result.model, one_host.model)
    )
    assert compute_nmse_db(actual, expected) < -25
