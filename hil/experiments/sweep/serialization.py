"""Serializes trials for a worker process, with the classes, functions and data that a notebook or script defined."""

import pickle
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from hil.errors import InputError
from hil.experiments.configuration.experiment import Setup
from hil.experiments.sweep.trial import Trial

MAX_CACHED_SETUP_BYTES = 2**14
"""A larger setup contains a user's object, such as a model, and is pickled again for each trial to bound the memory."""


@dataclass(frozen=True)
class SerializedTrial:
    fields: dict[str, Any]
    """The trial's fields except `setup`."""
    setup: bytes
    """The pickled setup, in which a data set that was given as an object is replaced by its `id`."""
    data_set: bytes | None
    """That data set, pickled, if the worker has not yet received it."""


class TrialSerializer:
    """Serializes the trials of one worker. Data sets can be large, so each is sent only once."""

    def __init__(self) -> None:
        self._sent_data_set_ids: set[int] = set()
        self._pickled_setups: dict[int, tuple[Setup, bytes]] = {}
        """By the `id` of the setup, which is kept alive so that its `id` is not reused."""

    def serialize(self, trial: Trial) -> SerializedTrial:
        fields = dict(vars(trial))
        setup = fields.pop("setup")
        data_set, pickled_data_set = setup.experiment.data.name, None
        is_object = not isinstance(data_set, str)
        if id(setup) in self._pickled_setups:
            pickled_setup = self._pickled_setups[id(setup)][1]
        else:
            pickled_setup = _pickle_object(_replace_data_set(setup, id(data_set)) if is_object else setup)
            if len(pickled_setup) <= MAX_CACHED_SETUP_BYTES:
                self._pickled_setups[id(setup)] = setup, pickled_setup
        if is_object and id(data_set) not in self._sent_data_set_ids:
            pickled_data_set = _pickle_object(data_set)
            self._sent_data_set_ids.add(id(data_set))  # The sweep's plan keeps the object alive.
        return SerializedTrial(fields, pickled_setup, pickled_data_set)


def deserialize_trial(serialized: SerializedTrial, data_sets: dict[int, Any]) -> Trial:
    """Return the trial. `data_sets` caches the data sets of earlier trials by `id`, and is updated in place."""
    setup: Setup = pickle.loads(serialized.setup)
    name_or_id = setup.experiment.data.name
    if serialized.data_set:
        data_sets[name_or_id] = pickle.loads(serialized.data_set)
    if not isinstance(name_or_id, str):
        setup = _replace_data_set(setup, data_sets[name_or_id])
    return Trial(setup=setup, **serialized.fields)


def _replace_data_set(setup: Setup, data_set_or_id: Any) -> Setup:
    """Return a copy of `setup` whose `data.name` is `data_set_or_id`."""
    data = setup.experiment.data.model_copy(update={"name": data_set_or_id})
    return replace(setup, experiment=setup.experiment.model_copy(update={"data": data}))


def _pickle_object(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except NameError as error:  # cloudpickle evaluates the annotations of the objects that it pickles.
        raise InputError(
            f"a type annotation cannot be pickled for a worker process ({error}); write it as a string literal"
        ) from error
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"an object in the settings cannot be pickled for a worker process ({error}); "
            "pass a function that builds it, and open files or connections inside that function"
        ) from error
