"""`airsum device`: holds one radio, and trains on the device's own data whenever the server asks."""

from collections.abc import Callable
from pathlib import Path

from hil.errors import InputError
from hil.experiments.joining import open_device
from hil.learning.settings import MODELS, DataSettings, TrainingSettings, validate_name_or_object
from hil.remote.device_settings import load_device_settings
from hil.settings import parse_settings
from hil.settings.imports import allow_imports_from
from hil.shutdown import preload_library


def serve_device(device_path: Path, report_status: Callable[[str], None], *, once: bool = False) -> None:
    """Serve one server after another, until the process is interrupted or, with `privacy`, a task fails.

    Args:
        device_path: The device's file.
        report_status: Is called with one line for each round.
        once: Whether to return when a server has closed its bench normally.
    """
    settings, source = load_device_settings(device_path)
    if settings.model is None or settings.data is None:
        raise InputError(f"{source.name}: {'data' if settings.model else 'model'}: airsum device requires this key")
    try:
        validate_name_or_object(settings.model, MODELS)
    except ValueError as error:
        raise InputError(f"{source.name}: model: {error}") from None
    data = parse_settings(DataSettings, settings.data, source, key_prefix="data")
    parse_settings(TrainingSettings, settings.training, source, key_prefix="training")
    state_directory = settings.state_directory or source.base_directory / f"{device_path.stem}-state"

    # PyTorch is imported before the radio streams, because the import would starve the stream's thread.
    preload_library("torch")
    from threadpoolctl import threadpool_limits

    from hil.remote.training.device_trainer import DeviceTrainer

    report_status(f"joining the server at {settings.server}")
    with allow_imports_from(source.base_directory), threadpool_limits(1, "blas"), open_device(device_path) as device:
        if "join_timeout_s" not in settings.model_fields_set:  # An outage, or a pause between runs, may last for hours.
            device.join_timeout_s = None
        trainer = DeviceTrainer(device, settings.model, data, state_directory)
        report_status(f"device {device.index}: waiting for tasks from {settings.server}")
        while (task := device.receive_task()) or not once:
            if task is None:
                report_status("the server has finished; waiting for the next")
                continue
            try:
                is_used = trainer.execute_task(task)
            except InputError as error:
                report_status(f"round {task.round_index}: declined: {error}")
                # The message may quote the device's data or code, so the server receives only the key that it names.
                device.decline_task(_get_public_reason(error), task)
                if settings.privacy:  # An error can depend on the data, so each one would be an uncharged query.
                    raise InputError(f"{error}; a device with privacy stops at its first error") from None
            else:
                report_status(f"round {task.round_index}: {'used' if is_used else 'left out'}")


def _get_public_reason(error: InputError) -> str:
    subject = str(error).partition(":")[0]
    is_key = subject.partition(".")[0] in ("model", "data", "training") and " " not in subject
    return f"{f'its {subject} does not fit the run' if is_key else 'it cannot train'}; see the device's output"
