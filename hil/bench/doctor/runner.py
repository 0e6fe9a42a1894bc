"""Runs the checks in order, and skips those whose prerequisites have failed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from hil.bench.doctor.channel import check_channel
from hil.bench.doctor.clocks import MAX_IQ_ERROR_DEG, check_clocks, get_max_angle_error_deg
from hil.bench.doctor.hardware import GainSetter, open_plutos
from hil.bench.doctor.leakage import check_leakage
from hil.bench.doctor.levels import balance_gains, check_levels
from hil.bench.doctor.mirrors import check_mirrors
from hil.bench.doctor.remote_devices import check_devices
from hil.bench.doctor.results import (
    Capability,
    CheckResult,
    CheckStatus,
    Diagnosis,
    ResultCallback,
    create_failure_result,
)
from hil.bench.doctor.signal_paths import SignalPath, create_link, visit_signal_paths
from hil.bench.doctor.throughput import check_throughput
from hil.bench.doctor.trial_sums import check_trial_sums
from hil.bench.pluto import PlutoBench
from hil.bench.settings import Bench, RigBench
from hil.errors import BenchError, InputError
from hil.link import Link
from hil.phy.diagnostics.health import Health
from hil.phy.io.device.remote_rig import RemoteRig
from hil.phy.link import RadioLink
from hil.radios.rig import Rig
from mirror_controller import MirrorError

MONITOR_DURATION_S = 2.0
MAX_BALANCING_STEPS = 2
"""One step makes a masked transmitter detectable, and a second equalizes the levels."""

LinkCallback = Callable[[RadioLink, Health], None]


def diagnose_bench(
    bench: Bench,
    on_result: ResultCallback | None = None,
    after_checks: LinkCallback | None = None,
    *,
    leakage: bool = False,
) -> Diagnosis:
    """Run every check that applies to the backend of `bench`. Its radios transmit for several seconds.

    Args:
        bench: The bench to open and check.
        on_result: Called with each result as soon as it is available.
        after_checks: Called with the open link of the first antenna and carrier after its last check, if every
            transmitter was detected.
        leakage: Whether to run only the check `leakage` after the radios have opened.
    """
    if leakage and not isinstance(bench, RigBench):
        raise InputError(f"--leakage needs radios to measure, and a {bench.backend} bench has none")
    diagnosis = Diagnosis(is_leakage_only=leakage)

    def report_result(result: CheckResult) -> None:
        diagnosis.check_results.append(result)
        if on_result:
            on_result(result)

    try:
        with ExitStack() as stack:
            link_or_rig: Link | Rig | None
            set_gains = None
            if isinstance(bench, PlutoBench):
                link_or_rig, set_gains = open_plutos(bench, stack, report_result) or (None, None)
            else:
                link_or_rig = stack.enter_context(bench.open(seed=0))
            if isinstance(link_or_rig, RemoteRig):
                report_result(devices := check_devices(link_or_rig.transmitter_group))
                if devices.status == "fail":
                    return diagnosis
            if isinstance(link_or_rig, Rig):
                assert isinstance(bench, RigBench)
                diagnosis.level, rig = link_or_rig.level, _probe_mirrors(link_or_rig, report_result)
                report_result(throughput := check_throughput(rig, bench, MONITOR_DURATION_S))
                if throughput.status != "fail" and leakage:
                    _measure_leakage(rig, bench, report_result)
                elif throughput.status != "fail":
                    _diagnose_rig(rig, bench, diagnosis, report_result, set_gains, after_checks)
            elif link_or_rig:
                link_or_rig.begin_round(1)
                result, diagnosis.capability = check_trial_sums(link_or_rig, include_iq=True)
                diagnosis.level = link_or_rig.info.level
                report_result(result)
    except BenchError as error:
        report_result(create_failure_result("radio", error))
    return diagnosis


def _probe_mirrors(rig: Rig, report_result: ResultCallback) -> Rig:
    """Return `rig`, without its mirrors if they do not respond."""
    try:
        if rig.mirrors:
            rig.mirrors.apply(rig.known_states[0] if rig.known_states else 0)
    except MirrorError as error:
        report_result(create_failure_result("mirror board", error))
        return replace(rig, mirrors=None, known_states=None)
    return rig


def _report_with_label(report_result: ResultCallback, label: str, result: CheckResult) -> None:
    if label:
        result = replace(result, summary=f"{label}: {result.summary}", values=result.values | {"path": label})
    report_result(result)


def _measure_leakage(rig: Rig, bench: RigBench, report_result: ResultCallback) -> None:
    for path in visit_signal_paths(replace(rig, mirrors=None, known_states=None), bench):
        with create_link(path.rig, path.bench) as link:
            for result in check_leakage(link):
                _report_with_label(report_result, path.label, result)


def _diagnose_rig(
    rig: Rig,
    bench: RigBench,
    diagnosis: Diagnosis,
    report_result: ResultCallback,
    set_gains: GainSetter | None,
    after_checks: LinkCallback | None,
) -> None:
    """Check every antenna and carrier. They share the gains, so only the first suggests gains and a capability."""
    for index, path in enumerate(visit_signal_paths(rig, bench)):
        report_path_result = partial(_report_with_label, report_result, path.label)
        if index:
            _diagnose_path(path, report_path_result, None, None)
        else:
            diagnosis.capability = _diagnose_path(path, report_path_result, set_gains, after_checks)


def _diagnose_path(
    path: SignalPath, report_result: ResultCallback, set_gains: GainSetter | None, after_checks: LinkCallback | None
) -> Capability:
    """Check one antenna on one carrier. With `set_gains`, unequal levels are balanced first and gains are suggested."""
    bench, remaining_step_count = path.bench, MAX_BALANCING_STEPS
    while True:
        with create_link(path.rig, bench) as link:
            try:
                health = link.measure_health(MONITOR_DURATION_S)
            except BenchError as error:
                report_result(create_failure_result("lock", error))
                return "none"
            pluto_bench = bench if set_gains and isinstance(bench, PlutoBench) else None
            balanced = balance_gains(health, pluto_bench) if pluto_bench and remaining_step_count else None
            if not (set_gains and balanced):
                capability = _check_link(link, bench, pluto_bench, health, report_result)
                if after_checks and all(transmitter.is_detected for transmitter in health.transmitters):
                    after_checks(link, health)
                return capability
        bench, result = balanced
        set_gains(bench)
        report_result(result)
        remaining_step_count -= 1


def _check_link(
    link: RadioLink, bench: RigBench, pluto_bench: PlutoBench | None, health: Health, report_result: ResultCallback
) -> Capability:
    results = [
        *check_levels(health, pluto_bench, link.rig.receiver.name, has_target_snr=bench.target_snr_db is not None),
        *check_channel(health, link.rig.receiver.name),
        *check_clocks(health, bench),
    ]
    for result in results:
        report_result(result)
    check_statuses = {(result.check, result.status) for result in results}
    if ("level", "fail") in check_statuses:
        return "none"
    return _check_mirrors_and_sums(link, bench, health, check_statuses, report_result)


def _check_mirrors_and_sums(
    link: RadioLink,
    bench: RigBench,
    health: Health,
    check_statuses: set[tuple[str, CheckStatus]],
    report_result: ResultCallback,
) -> Capability:
    """Run the mirror checks and the trial sums, and return the bench's capability."""
    try:
        # Multipath and movement vary the gain between pilot symbols, which masks a mirror transition.
        is_channel_static = {("echoes", "pass"), ("movement", "pass")} <= check_statuses
        for result in check_mirrors(link, bench, measure_settling=is_channel_static):
            report_result(result)
    except BenchError as error:
        report_result(create_failure_result("mirror states", error))
    result, capability = check_trial_sums(link, include_iq=get_max_angle_error_deg(health) <= MAX_IQ_ERROR_DEG)
    report_result(result)
    return capability
