"""Runs a survey: for each placement, moves the antennas, sounds the states and saves the gains."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hil.bench.opening import open_link
from hil.bench.settings import Bench
from hil.channel.independence.validity import compute_control_correlations
from hil.errors import BenchError, InputError
from hil.experiments.observers.page import open_optional_page
from hil.experiments.survey.benches import load_benches
from hil.experiments.survey.plan import SurveyRequest, check_survey_size, create_header
from hil.experiments.survey.resume import check_same_bench, check_same_survey, read_stored_header
from hil.experiments.survey.visits import PILOT_COUNT, VisitSchedule
from hil.link import state_of
from hil.results.outputs import OutputKind, check_output
from hil.results.surveys.formats import is_netcdf
from hil.results.surveys.netcdf import Placement, SurveyHeader, SurveyWriter, lock_survey
from hil.seeds import create_rng
from hil.settings import FileOrContent, Overrides

if TYPE_CHECKING:
    from hil.live.page import LivePage

DEFAULT_PLACEMENT_COUNT = 32


@dataclass(frozen=True)
class SurveyProgress:
    """The state of a survey after a placement."""

    header: SurveyHeader
    placement_count: int
    """The number of placements in the file."""
    new_placement_count: int
    """The number of those that this call measured."""
    air_time_s: float
    control_correlation: float | None = None
    """The same-state control's correlation at the newest placement, for the worst device."""


def take_survey(
    bench: FileOrContent,
    out: Path | str,
    placements: int = DEFAULT_PLACEMENT_COUNT,
    *,
    states: Sequence[int] | None = None,
    sample: int | None = None,
    carriers_hz: Sequence[float] | None = None,
    average: int | None = None,
    seed: int | None = None,
    overrides: Overrides | None = None,
    move: Callable[[int], None] | None = None,
    ask: Callable[[int], None] | None = None,
    on_placement: Callable[[SurveyProgress], None] | None = None,
    live: bool = False,
    port: int = 0,
) -> SurveyProgress:
    """Measure until `out` contains `placements` placements. An existing survey in `out` is resumed.

    The radios are off while `move` or `ask` runs. `states`, `sample`, `carriers_hz`, `average` and `seed` default to
    the stored values when a survey is resumed.

    Args:
        bench: A path or a dict.
        out: The netCDF file to write.
        placements: The total number of antenna placements.
        states: The mirror states to measure.
        sample: The number of states to sample, as an alternative to `states`.
        carriers_hz: The carriers to measure. The default is those of the bench.
        average: The number of visits that are averaged into each gain.
        seed: Seeds the state sample, the visit order and a simulated bench's placements.
        overrides: Changes by dotted key, each starting with `bench`.
        move: Called with the index before every placement. Without it, a simulated bench moves its own antennas.
        ask: Without `move`, any other bench calls this with the index before each placement but the first.
        on_placement: Called after each placement is saved.
        live: Whether to serve the live page.
        port: The live page's port. 0 selects a free one.
    """
    out, request = Path(out), SurveyRequest(states, sample, carriers_hz, average, seed)
    if placements < 1:
        raise InputError(f"placements: expected 1 or more, not {placements}")
    check_output(out, OutputKind("a survey", is_netcdf), [] if isinstance(bench, Mapping) else [Path(bench)])
    page_context = open_optional_page(
        live, f"airsum survey: {out}", port, has_sums=False
    )  # Validates `port` immediately.
    with lock_survey(out), page_context as page:
        return _measure_remaining_placements(
            bench, overrides or {}, out, placements, request, move, ask, on_placement, page
        )


def _measure_remaining_placements(
    bench: FileOrContent,
    overrides: Overrides,
    output_path: Path,
    placement_count: int,
    request: SurveyRequest,
    move_antennas: Callable[[int], None] | None,
    prompt_for_move: Callable[[int], None] | None,
    on_placement: Callable[[SurveyProgress], None] | None,
    page: LivePage | None,
) -> SurveyProgress:
    header, stored_count = read_stored_header(output_path)
    stored_carriers_hz = header.carriers_hz if header and len(header.carriers_hz) > 1 else None
    benches = load_benches(bench, overrides, request.carriers_hz or stored_carriers_hz, header)
    if header:
        check_same_survey(output_path, header, request, benches)
        if stored_count >= placement_count:
            return SurveyProgress(header, stored_count, 0, 0.0)
        check_survey_size(header, placement_count)

    writer, air_time_s = SurveyWriter.reopen(output_path) if header else None, 0.0
    try:
        for index in range(stored_count, placement_count):
            if page:
                page.status = f"Placement {index + 1} of {placement_count}"
            if move_antennas:
                move_antennas(index)
            elif header and not benches[0].self_contained:
                if prompt_for_move is None:
                    raise InputError("this bench cannot move its own antennas; pass `move`, a function that does")
                prompt_for_move(index)
            header, placement = _measure_placement(benches, index, header, request, placement_count, page)
            if writer:
                writer.append(placement)
            else:
                writer = SurveyWriter.create(output_path, header, placement)
            air_time_s += placement.air_time_s
            control_correlation = compute_control_correlations(placement.gains[None], placement.control[None]).min()
            progress = SurveyProgress(
                header, index + 1, index + 1 - stored_count, air_time_s, float(control_correlation)
            )
            if on_placement:
                on_placement(progress)
    except BaseException as error:
        if writer:
            error.add_note(
                f"{output_path} holds {writer.placement_count} of {placement_count} placements, "
                "and the same command continues it"
            )
        raise
    return progress


def _measure_placement(
    benches: list[Bench],
    index: int,
    header: SurveyHeader | None,
    request: SurveyRequest,
    placement_count: int,
    page: LivePage | None,
) -> tuple[SurveyHeader, Placement]:
    """Measure one placement. Also return the survey's header, which is created at the first placement."""
    seed = header.seed if header else request.seed or 0
    soundings = []
    for bench in benches:
        with (
            open_link(bench, derive_placement_seed(seed, index)) as link,
            page.observe_link(link) if page else nullcontext(),
        ):
            if header is None:
                header = create_header(link.info, benches, request)
                check_survey_size(header, placement_count)
            check_same_bench(header, link.info)
            visits = VisitSchedule.draw(len(header.states), header.average, create_rng(seed, "survey order", index))
            link.begin_round(1)
            masks = np.array(header.states)[visits.states]
            carrier_count = 1 if bench.tunable else max(len(header.carriers_hz), 1)
            soundings += [
                replace(link.sound(state_of(masks, carrier_index), PILOT_COUNT), states=masks)
                for carrier_index in range(carrier_count)
            ]
    assert header is not None
    gains = np.stack([sounding.gains[: header.device_count] for sounding in soundings])
    if not np.isfinite(gains).all():
        raise BenchError(f"placement {index} gave a gain that is not a finite number, and was not saved")
    if page:
        page.show_placement(index, soundings, header.carriers_hz)
    air_time_s = sum(sounding.cost.air_time_s for sounding in soundings)
    control_state = header.states[visits.control_state]
    return header, Placement(visits.average_by_state(gains), visits.average_controls(gains), control_state, air_time_s)


def derive_placement_seed(seed: int, index: int) -> int:
    """Return the seed with which the bench is opened for placement `index` of a survey with `seed`."""
    return int(create_rng(seed, "placement", index).integers(2**62))
