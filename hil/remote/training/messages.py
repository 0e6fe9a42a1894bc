"""The two messages of a training round: the server's task, and the report that accompanies a device's update."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import BaseModel, Field, JsonValue
from torch import Tensor

from hil.errors import InputError
from hil.radios.settings import MAX_TRANSMITTERS
from hil.remote.codec import ProtocolError, decode_value, encode_value

WEIGHTS_NAME = "weights"
BUFFER_PREFIX = "buffer/"
BROADCAST_PREFIX = "broadcast/"

DtypeName = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64",
    "bfloat16", "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in get_args(DtypeName)}
type Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=1 << 31)], ...], Field(max_length=16)]


class _Model(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class ModelDescription(_Model, frozen=True):
    """What a device compares with the model of its own file."""

    parameter_shapes: tuple[Shape, ...]
    """Those of the trainable parameters, in order."""
    frozen_norm: float
    """The L2 norm of the frozen parameters, which are not sent."""


class RunDescription(_Model, frozen=True):
    """The part of a task that is the same in every round. It contains no name that a device would import."""

    run_id: str = Field(pattern=r"^[0-9a-f]{16}$")
    seed: int = Field(ge=0)
    device_count: int = Field(ge=1, le=MAX_TRANSMITTERS)
    training: dict[str, JsonValue]
    partition: dict[Literal["labels_per_device", "dirichlet_alpha", "shards_per_device"], int | float]
    output_count: int = Field(ge=1, lt=1 << 24)
    label_names: tuple[str, ...] | None
    model: ModelDescription


class TrainingTask(_Model, frozen=True):
    """Its tensors are the weights, the buffers and the algorithm's broadcast."""

    run: RunDescription
    round_index: int = Field(ge=1)
    learning_rate: float = Field(ge=0)
    mean_steps: float = Field(gt=0)
    broadcast: dict[str, JsonValue]
    """The entries of `Algorithm.broadcast` that are not tensors."""
    last_used_rounds: tuple[int, ...]
    """By device: the last round that used its update, or 0. The device continues from its state after that round."""


class TrainingReport(_Model, frozen=True):
    """Its tensors are the changes of the model's buffers."""

    step_count: int = Field(ge=1, lt=1 << 31)
    training_score: float | None
    mean_square: float | None = Field(ge=0)


class _EncodedTensor(_Model, frozen=True):
    """Raw little-endian values, since the codec's NumPy arrays cannot hold bfloat16."""

    dtype: DtypeName
    shape: Shape
    values: bytes


class _EncodedMessage[Content: BaseModel](_Model, frozen=True):
    content: Content
    tensors: dict[str, _EncodedTensor]


@dataclass(frozen=True)
class Message[Content: BaseModel]:
    content: Content
    tensors: Mapping[str, Tensor]

    def select_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, keyed by the rest of the name."""
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}


def encode_message(content: BaseModel, tensors: Mapping[str, Tensor]) -> bytes:
    encoded_tensors = {name: _encode_tensor(tensor) for name, tensor in tensors.items()}
    return encode_value({"content": content.model_dump(mode="json"), "tensors": encoded_tensors})


def decode_message[Content: BaseModel](content_class: type[Content], payload: bytes) -> Message[Content]:
    """Invert `encode_message`. Raise `InputError` if `payload` is malformed."""
    try:
        message = decode_value(payload, _EncodedMessage[content_class])  # type: ignore[valid-type]
        return Message(message.content, {name: _decode_tensor(tensor) for name, tensor in message.tensors.items()})
    except (ProtocolError, ValueError, RuntimeError) as error:
        raise InputError(f"invalid {content_class.__name__}: {error}") from None


def _encode_tensor(tensor: Tensor) -> dict[str, Any]:
    flat_tensor = tensor.detach().cpu().to_dense().resolve_conj().contiguous().view(-1)
    values = flat_tensor.view(torch.uint8).numpy().tobytes() if len(flat_tensor) else b""
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tuple(tensor.shape), "values": values}


def _decode_tensor(encoded: _EncodedTensor) -> Tensor:
    dtype = DTYPES[encoded.dtype]
    flat_tensor = (
        torch.frombuffer(bytearray(encoded.values), dtype=dtype) if encoded.values else torch.empty(0, dtype=dtype)
    )
    return flat_tensor.view(encoded.shape)
