"""Validates that a resumed survey has the settings with which it was started."""

from pathlib import Path
from typing import Any

from hil.bench.settings import Bench
from hil.channel.survey import describe_states
from hil.errors import InputError
from hil.experiments.survey.benches import get_carriers_hz, parse_with_stored_defaults
from hil.experiments.survey.plan import SurveyRequest
from hil.link import LinkInfo
from hil.results.surveys.netcdf import SurveyHeader, read_header
from hil.settings import Document, Source


def read_stored_header(path: Path) -> tuple[SurveyHeader | None, int]:
    """Return the header and the placement count of the survey at `path`, or (None, 0) if there is no file."""
    try:
        return read_header(path) if path.exists() else (None, 0)
    except InputError as error:
        raise InputError(f"{error}; the file was not modified, so choose another --out") from None


def check_same_survey(path: Path, header: SurveyHeader, request: SurveyRequest, benches: list[Bench]) -> None:
    """Raise `InputError` if `request` or `benches` conflicts with the stored `header`.

    A physical bench's addresses and gains may change between sessions. A simulated bench must not change at all.
    """
    settings = benches[0].model_dump(mode="json")
    sample_size = None if request.sample_size is None else min(request.sample_size, 2**header.mirror_count)
    value_pairs: dict[str, tuple[Any, Any]] = {
        "backend": (header.bench.get("backend"), settings["backend"]),
        "mirrors.inverted": (_get_inverted_mirrors(header.bench), _get_inverted_mirrors(settings)),
        "carriers": (list(header.carriers_hz), list(get_carriers_hz(benches)) if header.carriers_hz else None),
        "sample": (len(header.states), sample_size),
        "average": (header.average, request.average),
        "seed": (header.seed, request.seed),
    }
    if request.states is not None and tuple(sorted(request.states)) != header.states:
        value_pairs["states"] = (describe_states(header.states), "those given")
    value_pairs = {name: pair for name, pair in value_pairs.items() if pair[1] is not None}
    if benches[0].self_contained and header.bench.get("backend") == settings["backend"]:
        # Parsing the stored settings again fills in the keys that later versions added.
        stored = parse_with_stored_defaults(Document(header.bench, Source.from_path(path)), header).model_dump(
            mode="json"
        )
        value_pairs |= {f"bench.{key}": (stored[key], value) for key, value in settings.items()}
    for name, (stored_value, current_value) in value_pairs.items():
        if stored_value != current_value:
            raise InputError(
                f"{path} was started with {name} {stored_value}, not {current_value}; "
                "use the original value, or choose another --out"
            )


def _get_inverted_mirrors(settings: dict[str, Any]) -> list[int]:
    """Return the indices of the mirrors whose polarity is reversed, which determines the meaning of a mask."""
    return sorted((settings.get("mirrors") or {}).get("inverted") or [])


def check_same_bench(header: SurveyHeader, info: LinkInfo) -> None:
    """Raise `InputError` if the open link's level, transmitter count or mirror count differs from `header`."""
    for name, stored_value, current_value in (
        ("level", header.level, info.level),
        ("transmitters", header.device_count, min(info.devices, info.transmitters)),
        ("mirrors", header.mirror_count, info.mirror_count),
    ):
        if stored_value != current_value:
            raise InputError(
                f"the survey was started with {name} {stored_value}, but this bench has {current_value}; "
                "choose another --out"
            )
