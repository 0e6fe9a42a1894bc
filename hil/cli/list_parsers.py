"""Parsers for the lists of mirror states and carriers in command-line options."""

import re

from hil.errors import InputError

MAX_STATE_COUNT = 2**16
_INTEGER_PATTERN = "0x[0-9a-f]{1,16}|0b[01]{1,64}|[0-9]{1,20}"


def _split_items(text: str) -> list[str]:
    return re.sub(r"\s*-\s*", "-", text.lower()).replace(",", " ").split() or [text]


def parse_states(text: str | None) -> list[int] | None:
    """Parse masks and inclusive ranges such as `0,5,0x1f,8-11`. Return None if `text` is None or `all`."""
    if text is None or text.strip().lower() == "all":
        return None
    states: list[int] = []
    for item in _split_items(text):
        if ambiguous_match := re.search(r"(?<![0-9a-z])0[01]{2,}(?![0-9])", item):
            raise InputError(
                f"--states: {ambiguous_match[0]} could be binary or decimal; "
                f"write 0b{ambiguous_match[0]} for the bits, or {int(ambiguous_match[0])} for the number"
            )
        match = re.fullmatch(f"({_INTEGER_PATTERN})(?:-({_INTEGER_PATTERN}))?", item)
        bounds = [int(bound, 10 if bound.isdigit() else 0) for bound in match.groups() if bound] if match else []
        if not bounds or not 0 <= bounds[-1] - bounds[0] < MAX_STATE_COUNT - len(states):
            raise InputError(f"--states: cannot parse {item!r}; expected masks such as 0,5,0x1f or 8-11")
        states += range(bounds[0], bounds[-1] + 1)
    return states


def parse_carriers(text: str | None, option: str = "--carriers") -> list[float] | None:
    """Parse frequencies in hertz, or return None if `text` is None. `option` is the option's name in the error."""
    try:
        return None if text is None else [float(item) for item in _split_items(text)]
    except ValueError:
        raise InputError(f"{option}: cannot parse {text!r}; expected hertz, such as 3.5e9 or 905e6,925e6") from None
