"""Declarations of stored metrics: name, dimensions, unit and label."""

from typing import Any, Self

SENDER = "sender"
"""The dimension of a list with one entry for each sender of the round. Loaded results name it `device`."""

POWER_UNIT = "power units"
"""The unit of `max_power`, which the user chooses. Loaded results show W if the bench's budgets are in watts."""
ENERGY_UNIT = f"{POWER_UNIT} \N{MULTIPLICATION SIGN} s"
"""The corresponding unit of energy. Loaded results show J if the bench's budgets are in watts."""

_UNIT_BY_SUFFIX = {
    "db": "dB",
    "dbfs": "dBFS",
    "dbm": "dBm",
    "deg": "degrees",
    "hz": "Hz",
    "j": "J",
    "ppm": "ppm",
    "s": "s",
}
_UNIT_BY_SUFFIX |= {"bps": "bit/s", "rad": "rad", "m": "m", "ms": "ms", "w": "W"}
_UNIT_BY_QUANTITY = {"power": POWER_UNIT, "energy": ENERGY_UNIT, "accuracy": "share correct"}
_ABBREVIATIONS = {"ber", "mse", "nmse", "sinr", "snr", "crc", "qam"}


class Metric(str):
    """The name of a per-round metric, with its dimensions, unit and label as attributes.

    Use it as a dict key in place of a plain string: `{WRONG_SHARE: 0.1}`. The declaration passes with the value through
    any scheme that wraps another, and is stored with the results, so that loading them runs no user code.

    Attributes:
        dims: Empty for one value a round. A list has one dimension: `SENDER`, or another such as `phase` or
            `transmitter`.
        unit: The unit, for axes and tables. It is empty for a dimensionless value.
        label: The display name, for axes and tables.
    """

    dims: tuple[str, ...]
    unit: str
    label: str

    def __new__(cls, name: str, dims: tuple[str, ...] = (), unit: str | None = None, label: str | None = None) -> Self:
        """`dims` are the value's dimensions. By default a suffix of `name` gives `unit`, and the remainder `label`."""
        metric = super().__new__(cls, name)
        tokens = name.split("_")
        default_unit = (
            _UNIT_BY_SUFFIX[tokens.pop()]
            if len(tokens) > 1 and tokens[-1] in _UNIT_BY_SUFFIX
            else _UNIT_BY_QUANTITY.get(tokens[-1], "")
        )
        default_label = " ".join(token.upper() if token in _ABBREVIATIONS else token for token in tokens)
        metric.dims = tuple(dims)
        metric.unit = default_unit if unit is None else unit
        metric.label = default_label[:1].upper() + default_label[1:] if label is None else label
        return metric

    def declaration(self) -> dict[str, Any]:
        """Return the keyword arguments of `Metric(name, **declaration)` as JSON values."""
        return {"dims": list(self.dims), "unit": self.unit, "label": self.label}
