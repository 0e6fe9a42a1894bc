"""Opens a Pluto bench one component at a time, and reports a result for each."""

from collections.abc import Callable
from contextlib import ExitStack

from hil.bench.doctor.results import CheckResult, ResultCallback, create_failure_result
from hil.bench.mirrors import MirrorSettings
from hil.bench.pluto import PlutoBench, get_library_versions, start_rig
from hil.errors import AirsumError, BenchError
from hil.radios.pluto.group import open_group
from hil.radios.pluto.radio import Radio
from hil.radios.rig import Mirrors, Rig
from mirror_controller import MirrorError, SerialBank

MAX_ROUND_TRIP_S = 0.008
"""A longer round trip suggests that the USB serial adapter's latency timer is too high. A design choice."""

GainSetter = Callable[[PlutoBench], None]


def open_plutos(bench: PlutoBench, stack: ExitStack, report_result: ResultCallback) -> tuple[Rig, GainSetter] | None:
    """Return the rig and a function that changes its gains, or None if a library or radio failed.

    The rig has no mirrors if the mirror board failed.
    Every opened component is registered on `stack`, and its result is passed to `report_result`.
    """
    try:
        versions = get_library_versions()
    except BenchError as error:
        report_result(create_failure_result("libraries", error))
        return None
    report_result(CheckResult("libraries", "pass", ", ".join(map(" ".join, versions.items())), values=versions))
    board_stack = stack.enter_context(ExitStack())  # It closes after the radios have been silenced.
    group = stack.enter_context(open_group(bench))
    failures = [claim.exception() for claim in group.claim()]
    all_claimed = not any(failures)
    for index, radio in enumerate(group.radios):
        failures[index] = failures[index] or radio.submit(radio.configure).exception()
        report_result(_check_radio(radio, failures[index]))
    # Opening the serial port resets the board, which the process that holds the radios could be using.
    mirrors = _open_board(bench.mirrors, board_stack, report_result) if bench.mirrors and all_claimed else None
    return None if any(failures) else (start_rig(group, mirrors), group.set_gains)


def _check_radio(radio: Radio, failure: BaseException | None) -> CheckResult:
    if isinstance(failure, AirsumError):
        return create_failure_result("radio", failure)
    if failure:
        raise failure
    summary = "{model}, serial {serial}, firmware {firmware}".format_map(radio.identity)
    return CheckResult("radio", "pass", f"{radio.name}: {summary}", values=radio.identity)


def _open_board(settings: MirrorSettings, stack: ExitStack, report_result: ResultCallback) -> Mirrors | None:
    try:
        bank = stack.enter_context(settings.open_for_run())
    except (MirrorError, AirsumError) as error:
        report_result(create_failure_result("mirror board", error))
        return None
    if bank is None:
        if settings.port or settings.driver:
            report_result(CheckResult("mirror board", "pass", f"{settings.port or settings.driver} is held at mask 0"))
        return None
    summary = f"{bank.mirror_count} mirrors on {settings.port or settings.driver}"
    if not isinstance(bank, SerialBank):
        report_result(CheckResult("mirror board", "pass", summary))
        return bank
    round_trip_s = bank.measure_round_trip_s()
    summary += f", {round_trip_s * 1e3:.1f} ms for a command"
    values = {"round_trip_s": round_trip_s}
    if round_trip_s > MAX_ROUND_TRIP_S:
        report_result(
            CheckResult("mirror board", "warn", summary, "set the USB serial adapter's latency timer to 1 ms", values)
        )
    else:
        report_result(CheckResult("mirror board", "pass", summary, values=values))
    return bank
