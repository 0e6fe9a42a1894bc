"""The task loop of `airsum device`, with a stub in place of the radio and the trainer."""

import json
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from hil.errors import InputError
from hil.experiments.device_process import serve_device
from hil.remote.messages import Task

DEVICE_SETTINGS = {
    "server": "127.0.0.1:5600",
    "key": "device-0.key",
    "radio": {"uri": "ip:127.0.0.1:30431", "gain_db": -20},
    "carriers_hz": [915e6],
    "model": "logistic",
    "data": {"name": "mnist"},
}


@pytest.mark.parametrize(
    ("privacy", "expected_decline_count"), [(None, 3), ({"epsilon": 8, "clip_norm": 1, "rounds": 3}, 1)]
)
def test_only_a_private_device_stops_after_declining_a_task(tmp_path, monkeypatch, privacy, expected_decline_count):
    device, trainer = Mock(), Mock()
    device.receive_task.side_effect = [Task(1, b""), Task(2, b""), Task(3, b""), None]
    trainer.execute_task.side_effect = InputError("training diverged")
    monkeypatch.setattr("hil.experiments.device_process.open_device", lambda _: nullcontext(device))
    monkeypatch.setattr("hil.remote.training.device_trainer.DeviceTrainer", lambda *_: trainer)
    device_path = tmp_path / "device.yaml"
    device_path.write_text(json.dumps(DEVICE_SETTINGS | {"privacy": privacy}))
    with pytest.raises(InputError, match=r"training diverged; .* first error") if privacy else nullcontext():
        serve_device(device_path, print, once=True)
    assert device.decline_task.call_count == trainer.execute_task.call_count == expected_decline_count
