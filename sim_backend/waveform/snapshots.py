"""Snapshots of the simulation's mutable state, as JSON values and arrays."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hil.link import State


class Stateful:
    """A base class for snapshots. `ATTRIBUTE_BY_KEY` maps each stored key to an attribute's name.

    An attribute is a JSON value, an array, a random generator, a `Stateful`, or a tuple of `Stateful` objects. A
    snapshot shares its arrays with the simulation, which must therefore replace them and never modify them in place.
    """

    ATTRIBUTE_BY_KEY: ClassVar[Mapping[str, str]]

    def get_state(self) -> State:
        return {key: _to_snapshot(getattr(self, name)) for key, name in self.ATTRIBUTE_BY_KEY.items()}

    def restore(self, state: State) -> None:
        for key, name in self.ATTRIBUTE_BY_KEY.items():
            match getattr(self, name):
                case Stateful() as child:
                    child.restore(state[key])
                case tuple() as children:
                    for child, child_state in zip(children, state[key], strict=True):
                        child.restore(child_state)
                case np.random.Generator() as rng:
                    rng.bit_generator.state = json.loads(state[key])
                case _:
                    setattr(self, name, _to_snapshot(state[key]))


def _to_snapshot(value: Any) -> Any:
    match value:
        case Stateful():
            return value.get_state()
        case tuple() | list():
            return [_to_snapshot(child) for child in value]
        case np.random.Generator():
            return json.dumps(value.bit_generator.state)  # As text, since its integers have 128 bits.
    return value
