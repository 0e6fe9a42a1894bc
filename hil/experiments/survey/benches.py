"""Loads a survey's bench settings, one set for each carrier."""

from collections.abc import Sequence

from hil.bench.settings import Bench, apply_bench_overrides, parse_bench
from hil.errors import InputError
from hil.results.migrations.settings import (
    has_carrier_dependent_channel,
    migrate_bench,
)
from hil.results.surveys.netcdf import SurveyHeader
from hil.settings import Document, FileOrContent, Overrides
from hil.settings.overrides import BENCH, split_bench_overrides, validate_override_sections


def load_benches(
    bench: FileOrContent, overrides: Overrides, carriers_hz: Sequence[float] | None, stored_header: SurveyHeader | None
) -> list[Bench]:
    """Return the bench's settings at each carrier of the survey, or only once if the bench is not `tunable`.

    Args:
        bench: A path or a dict.
        overrides: Changes by dotted key, each starting with `bench`.
        carriers_hz: The carriers to survey. None selects those of the bench.
        stored_header: The header of the survey that is being resumed, or None for a new survey.
    """
    validate_override_sections(overrides, [BENCH], "a survey")
    _, replacement_bench, changes = split_bench_overrides(overrides)
    document = apply_bench_overrides(Document.from_file_or_content(replacement_bench or bench), changes)
    base_bench = parse_with_stored_defaults(document, stored_header)
    configured_carriers_hz = getattr(base_bench, "carriers_hz", None)
    carriers_hz = carriers_hz or configured_carriers_hz
    if not carriers_hz:
        return [base_bench]
    if not base_bench.tunable:
        if not configured_carriers_hz:
            raise InputError(f"a {base_bench.backend} bench has no carrier to change")
        if sorted(carriers_hz) != sorted(configured_carriers_hz):
            raise InputError(
                f"a {base_bench.backend} bench is surveyed at all of its carriers_hz, {list(configured_carriers_hz)}, "
                f"not at {list(carriers_hz)}; change bench.carriers_hz instead"
            )
        return [base_bench]
    # A simulated channel is drawn at the bench's configured carrier, and differs at the other carriers.
    depends_on_carrier = stored_header is None or has_carrier_dependent_channel(stored_header.format_version)
    if depends_on_carrier and getattr(base_bench, "room_carrier_hz", 0) is None:
        document = document.apply_overrides({"room_carrier_hz": get_carriers_hz([base_bench])[0]})
    carrier_overrides = (
        {"carrier_hz": carrier_hz} | ({"carriers_hz": [carrier_hz]} if configured_carriers_hz else {})
        for carrier_hz in carriers_hz
    )
    return [
        parse_with_stored_defaults(document.apply_overrides(carrier_override), stored_header)
        for carrier_override in carrier_overrides
    ]


def parse_with_stored_defaults(document: Document, stored_header: SurveyHeader | None) -> Bench:
    """Parse the bench with the defaults of `stored_header`'s format, so that a simulated channel stays the same."""
    content = migrate_bench(document.content, stored_header.format_version) if stored_header else document.content
    return parse_bench(content, document.source)


def get_carriers_hz(benches: list[Bench]) -> tuple[float, ...]:
    """Return the carriers of the survey for which `load_benches` returned `benches`."""
    if not benches[0].tunable and (listed_carriers_hz := getattr(benches[0], "carriers_hz", None)):
        return tuple(listed_carriers_hz)
    return tuple(bench.carrier_hz for bench in benches if hasattr(bench, "carrier_hz"))
