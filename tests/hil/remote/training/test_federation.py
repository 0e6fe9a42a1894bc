"""Both ends of remote training with exact sums and no radios. The expected values are those of one host."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hil.errors import InputError
from hil.learning.algorithms import Algorithm
from hil.learning.federation import Federation
from hil.learning.settings import DataSettings, TrainingSettings
from hil.remote.training.device_trainer import DeviceTrainer
from hil.remote.training.messages import TrainingReport, TrainingTask, decode_message, encode_message
from hil.remote.training.server import ServerFederation
from hil.remote.training.settings import merge_training_settings
from hil.settings import Source
from hil.updates import Dense

DEVICE_COUNT = 3
SOURCE = Source("device.yaml", Path())


def create_samples(sample_count, labels=(0, 1, 2)):
    rng = np.random.default_rng(sample_count)
    classes = np.arange(sample_count) % len(labels)
    return (rng.normal(size=(sample_count, 4)) + np.eye(4)[classes]).astype(np.float32), np.array(labels)[classes]


def create_model():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))


DATA = DataSettings(name=([create_samples(count) for count in (20, 30, 50)], create_samples(12)))


@dataclass
class RecordingDevice:
    """Stands in for the radio. Its transform state counts the updates that were used."""

    index: int
    settings: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(training={}, privacy=None))
    source: Source = SOURCE
    is_used: bool = True
    state: dict = field(default_factory=dict)

    def send_update(self, row, weight, attachment, task, save_state):
        self.row, self.weight, self.attachment = row, weight, attachment
        staged_state = {"used_count": self.state.get("used_count", 0) + 1}
        save_state(staged_state)
        self.state = staged_state if self.is_used else self.state
        return self.is_used

    def get_state(self):
        return self.state

    def restore(self, state):
        self.state = state


class DirectFleet:
    """Calls each device's trainer in this process."""

    device_count = DEVICE_COUNT

    def __init__(self, state_directory, model=create_model, data=DATA):
        self.devices, self.lost_devices = [RecordingDevice(index) for index in range(DEVICE_COUNT)], []
        self.trainers = [
            DeviceTrainer(device, model, data, state_directory / str(device.index)) for device in self.devices
        ]

    def get_lost_mask(self, senders):
        return np.isin(senders, self.lost_devices)

    def collect_updates(self, devices, task):
        self.task = task
        for index in devices:
            self.trainers[index].execute_task(task)
        senders = [self.devices[index] for index in devices]
        rows = Dense(np.stack([device.row for device in senders]), devices)
        weights, attachments = np.array([device.weight for device in senders]), [d.attachment for d in senders]
        return SimpleNamespace(senders=devices, mix=rows.mix, weights=weights, attachments=attachments)


def create_server(fleet, model=create_model, data=DATA, **training):
    return ServerFederation(fleet, model, data, TrainingSettings(**training), 7, Path())


def run_rounds(federation, round_indices, arriving_weight=None):
    for round_index in round_indices:
        contribution = federation.train(round_index, 0.1)
        weights = contribution.weights * (1 if arriving_weight is None else arriving_weight)
        federation.apply(contribution.updates.mix(weights), contribution, arriving_weight)
    return federation.copy_model_state()


@pytest.mark.parametrize(
    "training",
    [{}, {"algorithm": "scaffold"}, {"algorithm": "fedprox", "local_epochs": 1}, {"clip_norm": 0.01, "momentum": 0.5}],
    ids=str,
)
def test_weights_and_buffers_match_one_host(tmp_path, training):
    expected = run_rounds(Federation(create_model, DATA, TrainingSettings(**training), 3, 7, Path()), range(1, 4))
    actual = run_rounds(create_server(DirectFleet(tmp_path), **training), range(1, 4))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_a_device_that_is_not_used_keeps_its_memory(tmp_path):
    one_host = Federation(create_model, DATA, TrainingSettings(algorithm="scaffold"), 3, 7, Path())
    fleet = DirectFleet(tmp_path)
    server = create_server(fleet, algorithm="scaffold")
    for round_index, arriving_weight in enumerate(np.array([[1.0, 1, 1], [1, 0, 1], [1, 1, 1]]), start=1):
        fleet.devices[1].is_used = bool(arriving_weight[1])
        actual, expected = (run_rounds(end, [round_index], arriving_weight) for end in (server, one_host))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_a_lost_device_counts_as_one_that_was_not_selected(tmp_path):
    training, fleet = {"algorithm": "scaffold", "batch_size": "all"}, DirectFleet(tmp_path)
    one_host = Federation(create_model, DATA, TrainingSettings(**training), 3, 7, Path())
    server = create_server(fleet, **training)
    for round_index, senders in enumerate([[0, 1, 2], [0, 2], [0, 1, 2], [0, 1, 2]], start=1):
        fleet.lost_devices, fleet.devices[1].is_used = ([], True) if 1 in senders else ([1], False)
        used_mask = np.isin(range(DEVICE_COUNT), senders)
        actual = run_rounds(server, [round_index], used_mask / (used_mask @ [0.2, 0.3, 0.5]))
        contribution = one_host.train(round_index, 0.1, np.array(senders))
        one_host.apply(contribution.updates.mix(contribution.weights), contribution)
    torch.testing.assert_close(actual, one_host.copy_model_state(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("restarts_devices", [False, True])
def test_devices_return_to_the_round_of_a_resumed_server(tmp_path, restarts_devices):
    fleet = DirectFleet(tmp_path)
    server = create_server(fleet, algorithm="scaffold")
    run_rounds(server, [1, 2])
    checkpoint = server.get_state()
    expected = run_rounds(server, [3, 4, 5])
    fleet = DirectFleet(tmp_path) if restarts_devices else fleet
    resumed_server = create_server(fleet, algorithm="scaffold")
    resumed_server.restore(checkpoint)
    torch.testing.assert_close(run_rounds(resumed_server, [3, 4, 5]), expected, atol=0, rtol=0)
    assert [device.state for device in fleet.devices] == [{"used_count": 5}] * DEVICE_COUNT


def test_a_new_run_does_not_inherit_the_state_of_the_previous_one(tmp_path):
    fleet = DirectFleet(tmp_path)
    expected = run_rounds(create_server(fleet, algorithm="scaffold"), [1, 2])
    torch.testing.assert_close(run_rounds(create_server(fleet, algorithm="scaffold"), [1, 2]), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("server_labels", "device_labels", "expected_class"), [((0, 1, 2), (1,), 1), (("a", "b", "c"), ("c",), 2)]
)
def test_a_device_trains_on_all_its_data_with_the_servers_classes(
    tmp_path, server_labels, device_labels, expected_class
):
    device_data = DataSettings(name=(create_samples(17, device_labels), create_samples(4, device_labels)))
    server_data = DataSettings(name=(create_samples(9, server_labels), create_samples(6, server_labels)))
    fleet = DirectFleet(tmp_path, "logistic", device_data)
    run_rounds(create_server(fleet, "logistic", server_data), [1])
    assert [device.weight for device in fleet.devices] == [17] * DEVICE_COUNT
    assert np.flatnonzero(fleet.devices[0].row[-3:] > 0).tolist() == [expected_class]  # The change of the biases.


def create_private_fleet(state_directory, model):
    fleet = DirectFleet(state_directory, model)
    for device in fleet.devices:
        device.settings.privacy = {"clip_norm": 1}
    return fleet


class CountingModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.total += inputs.sum()
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("model", "training", "message"),
    [
        ("logistic", {"local_epochs": 1}, "^training.local_epochs: .* sample count"),
        ("logistic", {"batch_size": "all"}, "^training.batch_size: .* sample count"),
        ("logistic", {"algorithm": "fedsgd"}, "^training.algorithm: .* sample count"),
        (create_model, {}, "running statistics"),
        (CountingModel, {}, "changes the model's buffers"),
    ],
)
def test_a_private_device_rejects_what_the_noise_does_not_cover(tmp_path, model, training, message):
    fleet = create_private_fleet(tmp_path, model)
    server = create_server(fleet, model, **training)
    with pytest.raises(InputError, match=message):
        server.train(1, 0.1)
    assert not fleet.devices[0].state


def test_a_private_device_reports_nothing_but_the_update(tmp_path):
    fleet = create_private_fleet(tmp_path, "logistic")
    server = create_server(fleet, "logistic")
    assert server.train(1, 0.1).weights.tolist() == [1 / 3] * 3
    assert [(device.weight, device.attachment) for device in fleet.devices] == [(1, b"")] * DEVICE_COUNT


def test_another_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match="15 trainable parameters differ in shape from the server's 53"):
        run_rounds(create_server(DirectFleet(tmp_path, "logistic")), [1])


def test_other_frozen_parameters_are_rejected(tmp_path):
    def create_frozen_model(value):
        return nn.Sequential(nn.PReLU(init=value).requires_grad_(False), nn.Linear(4, 3))

    with pytest.raises(InputError, match="frozen parameters differ"):
        run_rounds(create_server(DirectFleet(tmp_path, create_frozen_model(0.1)), create_frozen_model(0.2)), [1])


@pytest.mark.parametrize(
    "server_settings",
    [{"loss": "requested:loss"}, {"algorithm": {"kind": "requested:Step"}}, {"optimizer": "requested:Step"}],
    ids=str,
)
def test_the_server_cannot_name_code(server_settings):
    with pytest.raises(InputError, match="a device imports only what its own file names"):
        merge_training_settings(server_settings, {}, SOURCE)
    assert "requested" not in sys.modules


def test_only_the_device_selects_its_code_and_its_compute_device():
    merged = merge_training_settings({"loss": "a:b", "device": "cuda", "local_steps": 9}, {"loss": "mine:loss"}, SOURCE)
    assert (merged.loss, merged.device, merged.local_steps) == ("mine:loss", "cpu", 9)


def test_a_broadcast_that_cannot_be_sent_is_rejected(tmp_path):
    class SetBroadcast(Algorithm):
        def broadcast(self, server):
            return {"indices": {1, 2}}

    with pytest.raises(InputError, match="must be a tensor or a JSON value"):
        run_rounds(create_server(DirectFleet(tmp_path), algorithm=SetBroadcast), [1])


REPORT = TrainingReport(step_count=3, training_score=0.5, mean_square=1.0)


@pytest.mark.parametrize(
    "attachment",
    [
        b"\xff" * 9,
        encode_message(REPORT, {"1.running_mean": torch.full((5,), torch.nan, dtype=torch.float64)}),
        encode_message(REPORT, {"0.weight": torch.ones(5, 4, dtype=torch.float64)}),
    ],
    ids=["malformed", "not finite", "not a buffer"],
)
def test_an_invalid_report_affects_only_its_device(tmp_path, caplog, attachment):
    class FaultyFleet(DirectFleet):
        def collect_updates(self, devices, task):
            updates = super().collect_updates(devices, task)
            updates.attachments[1] = attachment
            return updates

    server = create_server(FaultyFleet(tmp_path))
    assert np.isnan(server.train(1, 0.1).training_scores).tolist() == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in run_rounds(server, [1]).values())
    assert "the report of device 1 is ignored" in caplog.text


def test_tensors_of_every_kind_survive_encoding():
    tensors = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 2),
        "transposed": torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "mask": torch.tensor([True, False]),
    }
    message = decode_message(TrainingReport, encode_message(REPORT, tensors))
    assert message.content == REPORT
    torch.testing.assert_close(dict(message.tensors), tensors, atol=0, rtol=0)


@settings(max_examples=200)
@given(st.integers(0, 200), st.integers(0, 8), st.binary(max_size=8))
def test_a_corrupted_message_decodes_or_raises_input_error(offset, removed_count, inserted):
    payload = encode_message(REPORT, {"buffer": torch.ones(2, 3)})
    corrupted = payload[:offset] + inserted + payload[offset + removed_count :]
    with pytest.raises(InputError, match="invalid TrainingTask"):
        decode_message(TrainingTask, corrupted)
    try:
        tensors = decode_message(TrainingReport, corrupted).tensors
    except InputError:
        return
    assert sum(tensor.nbytes for tensor in tensors.values()) < len(corrupted)
