"""Rejects a model whose buffers change in private training, since the noise covers only its parameters."""

from torch import nn

from hil.errors import InputError

BUFFER_ADVICE = "use GroupNorm or LayerNorm, or BatchNorm with track_running_stats=False"


def reject_running_statistics(model: nn.Module) -> None:
    """Raise `InputError` if a layer of `model` tracks running statistics."""
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            raise InputError(
                f"privacy: the running statistics of the model's layer {name} would be averaged without noise; "
                f"{BUFFER_ADVICE}"
            )


def reject_buffer_changes(changed_byte_count: int) -> None:
    """Raise `InputError` if a round of training has changed any buffer."""
    if changed_byte_count:
        raise InputError(
            f"privacy: training changes the model's buffers, which would be averaged without noise; {BUFFER_ADVICE}"
        )
