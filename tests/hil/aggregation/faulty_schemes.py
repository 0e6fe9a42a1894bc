"""User schemes that violate the scheme contract."""

from dataclasses import replace

import numpy as np

from hil.link import Burst
from hil.schemes.base import Aggregate, Scheme
from hil.settings import Settings
from hil.updates import Dense, standardize

BURST_DEFECTS = {
    "precoders over budget": {"precoders": np.full((3, 1), 5.0)},
    "rows over budget": {"payload": Dense(np.full((3, 1000), 5.0), np.arange(3))},
    "one-dimensional precoders": {"precoders": np.ones(3)},
    "long combiner": {"combiner": [1, 1]},
    "ndarray payload": {"payload": np.ones((3, 1000))},
    "complex rows": {"payload": Dense(np.full((3, 1000), 1j), np.arange(3))},
    "unknown kind": {"kind": "analog"},
    "unknown state": {"states": [4]},
    "scalar state": {"states": 0},
}
RESULT_DEFECTS = {
    "float cost": {"cost": 1.0},
    "short estimate": {"estimate": np.zeros(2)},
    "complex metric": {"metrics": {"gain": 1j}},
    "reserved metric": {"metrics": {"energy": 1}},
    "custom snapshot": {"snapshot": {"powers": [1, 2, 3], "candidates": [0], "gains_db": [0]}},
}


class FaultySchemeSettings(Settings):
    defect: str = ""


class FaultyScheme(Scheme):
    settings_model = FaultySchemeSettings

    def aggregate(self, updates, weights, link, rng):
        defect = self.settings.defect
        burst = Burst("real", standardize(updates), [0], np.ones((len(weights), 1)), [1])
        cost = link.send(replace(burst, **BURST_DEFECTS.get(defect, {}))).cost
        result = Aggregate(updates.mix(weights), cost, len(weights))
        if defect == "nan":
            result.estimate[0] = np.nan
            return result
        return result.estimate if defect == "ndarray result" else replace(result, **RESULT_DEFECTS.get(defect, {}))


class MisspelledMethod(Scheme):
    def agregate(self, updates, weights, link, rng): ...


class WrongInitSignature(FaultyScheme):
    def __init__(self): ...


class DictSettingsModel(FaultyScheme):
    settings_model = dict


class NoSettingsKeys(FaultyScheme):
    settings_model = Settings


class MissingRestore(FaultyScheme):
    def state(self):
        return {"memory": 1}


class UnserializableState(FaultyScheme):
    def state(self):
        return {"rng": np.random.default_rng(0)}


class RaisesInAggregate(FaultyScheme):
    def aggregate(self, updates, weights, link, rng):
        return 1 / 0
