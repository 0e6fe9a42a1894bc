"""Assembling a sweep's page from its figures and tables."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hil.reports.descriptions import describe_change
from hil.reports.exports import write_report_files
from hil.reports.labels import COST_AXES, label_directories
from hil.reports.page import InlineCodeText, Page, Section, use_plot_style, uses_perfect_csi
from hil.reports.run.report import ASSUMPTIONS, build_run_sections
from hil.reports.sweep.divergence import count_ended_runs
from hil.reports.sweep.fades import build_fade_parts
from hil.reports.sweep.panels import group_into_panels
from hil.reports.sweep.plots import find_missing_name, generate_figures
from hil.reports.sweep.table_formats import Table
from hil.reports.sweep.tables import build_panel_tables, build_settings_section, uses_elapsed_time
from hil.results.runs import Run
from hil.results.sweep.layout import Plot, describe_labels
from hil.results.sweep.reader import StoredPoint, StoredSweep, open_sweep
from hil.settings import suggest_name

MAX_PANELS = 8
MAX_TABLES = 24
MAX_FAILURES = 50
INTERVALS_TEXT = "Bands, bars and ± are 95% confidence intervals of the mean over seeds."
METHOD_TEXT = (
    "Within a seed all runs have the same data, start and simulated channel, so a paired difference is sharper than "
    "two bands suggest. Against a cost, a line joins the rounds that all its runs reached, each at its mean cost."
)
PLOTTED_COSTS = ("round", "time_units", "air_time_s", "energy")


def write_sweep_report(sweep_directories: Sequence[Path], path: Path, runs: Sequence[Run] = ()) -> None:
    """Write the page for `sweep_directories`, followed by `runs`, to `path`, with its exported files beside it."""
    page, tables = build_sweep_page(sweep_directories, runs)
    write_report_files(page, path, [file for table in tables for file in table.export_files()])


def build_sweep_page(sweep_directories: Sequence[Path], runs: Sequence[Run] = ()) -> tuple[Page, list[Table]]:
    """Return the page for `sweep_directories`, followed by `runs`, and the tables that are on it."""
    with ExitStack() as stack, use_plot_style():
        names = label_directories(sweep_directories)
        sweeps = {
            name: stack.enter_context(open_sweep(directory))
            for name, directory in zip(names, sweep_directories, strict=True)
        }
        parts = [
            *_build_status_sections(sweeps),
            *_build_result_parts(sweeps),
            *_build_bench_sections(sweeps),
            Section("Method", METHOD_TEXT, footnote=ASSUMPTIONS),
        ]
        parts += build_run_sections(runs, file_prefix="runs") if runs else []
    points = [point for sweep in sweeps.values() for point in sweep.points if point.metadata]
    page = Page(
        f"airsum: {sweeps[names[0]].manifest.title if len(sweeps) == 1 else f'{len(sweeps)} sweeps'}",
        [*(point.metadata["level"] for point in points), *(run.summary["level"] for run in runs)],
        [part.to_section() if isinstance(part, Table) else part for part in parts],
        uses_perfect_csi([*(point.settings["bench"] for point in points), *(run.summary["bench"] for run in runs)]),
    )
    return page, [part for part in parts if isinstance(part, Table)]


def _build_status_sections(sweeps: dict[str, StoredSweep]) -> Iterator[Section]:
    table: list[list[object]] = [["Sweep", "Title", "Seeds", "Finished runs", "Diverged", "Failed", "Not yet run"]]
    changes = []
    for name, sweep in sweeps.items():
        manifest = sweep.manifest
        counts = [sum(len(point.finished_indices) for point in sweep.points), sweep.diverged_count, sweep.failed_count]
        counts.append(sum(point.runs for point in manifest.points) - sum(counts))
        table.append([name, manifest.title, *(f"{count:,}" for count in (len(manifest.seeds), *counts))])
        changes += [f"{name}: " * (len(sweeps) > 1) + describe_change(change) for change in manifest.changes]
    if len(sweeps) == 1:  # The page's title names it, and the counts then fit a phone's width.
        table = [row[3:] + row[2:3] for row in table]
    yield Section("Runs", table=table, warnings=changes, footnote=INTERVALS_TEXT)
    for name, sweep in sweeps.items():
        if sweep.diverged_count:
            yield _list_excluded_runs(f"Diverged runs: {name}", sweep.iterate_divergences(), sweep.diverged_count)
        if sweep.failed_count:
            yield _list_excluded_runs(f"Failed runs: {name}", sweep.iterate_failures(), sweep.failed_count)


def _build_bench_sections(sweeps: dict[str, StoredSweep]) -> Iterator[Section]:
    """Yield the start time and the radios of each sweep that used any."""
    for name, sweep in sweeps.items():
        if radios := sweep.manifest.radios:
            keys = list(dict.fromkeys(key for radio in radios for key in radio))
            text = f"The sweep started at {sweep.manifest.started_at}." * bool(sweep.manifest.started_at)
            rows = [keys, *([str(radio.get(key, "")) for key in keys] for radio in radios)]
            yield Section(f"Radios: {name}", text, rows, is_detail=True)


def _list_excluded_runs(title: str, runs: Iterator[tuple[StoredPoint, int, str]], run_count: int) -> Section:
    rows = [
        (describe_labels(point.labels), seed, InlineCodeText(reason))
        for point, seed, reason in itertools.islice(runs, MAX_FAILURES)
    ]
    text = "They are left out of every mean, which flatters settings that fail on hard seeds."
    text += f" These are the first {MAX_FAILURES}; `error` in results.nc has all." * (run_count > len(rows))
    return Section(title, InlineCodeText(text), [("Settings", "Seed", "Reason"), *rows])


def _build_result_parts(sweeps: dict[str, StoredSweep]) -> Iterator[Section | Table]:
    tasks = dict.fromkeys(sweep.manifest.task for sweep in sweeps.values())
    for task in tasks:
        file_prefix = "sums" if task == "sum" and len(tasks) > 1 else ""
        task_sweeps = {name: sweep for name, sweep in sweeps.items() if sweep.manifest.task == task}
        points = [
            replace(point, labels={"sweep": name} | point.labels) if len(task_sweeps) > 1 else point
            for name, sweep in task_sweeps.items()
            for point in sweep.points
            if count_ended_runs(point)
        ]
        if not points:
            continue
        requested_plots = list(dict.fromkeys(plot for sweep in task_sweeps.values() for plot in sweep.manifest.plots))
        if requested_plots:
            yield _build_plots_section("Figures", requested_plots, points, file_prefix)
        all_panels = group_into_panels(points)
        for panel in all_panels[:MAX_PANELS]:
            yield from build_fade_parts(panel, file_prefix)
        target_accuracy = next(filter(None, (sweep.manifest.target_accuracy for sweep in task_sweeps.values())), None)
        for panel in all_panels[:MAX_TABLES]:
            yield from build_panel_tables(panel, target_accuracy, file_prefix)
        if len(all_panels) > MAX_TABLES:
            yield Section("More results", f"{len(all_panels) - MAX_TABLES:,} more panels are left out; see results.nc.")
        for title, plots in _get_default_plots(task, points).items():
            if plots := [plot for plot in plots if plot not in requested_plots and not find_missing_name(plot, points)]:
                yield _build_plots_section(title, plots, points, file_prefix)
        yield build_settings_section(points, next(iter(task_sweeps.values())).manifest.versions)


def _get_default_plots(task: str, points: list[StoredPoint]) -> dict[str, list[Plot]]:
    numeric_labels: dict[str, set[object]] = {}
    for point in points:
        for key, label in point.labels.items():
            if not isinstance(label, str) and key not in COST_AXES:
                numeric_labels.setdefault(key, set()).add(label)
    if task == "sum":
        return {
            "Errors": [
                Plot(y=y, x=key) for key in numeric_labels if len(numeric_labels[key]) > 1 for y in ("mse", "raw_ber")
            ]
        }
    score = "accuracy" if any("accuracy" in point.variables for point in points) else "loss"
    costs = [*PLOTTED_COSTS, *["elapsed_s"] * uses_elapsed_time(points)]
    return {
        f"{score.capitalize()} against cost": [Plot(y=score, x=cost) for cost in costs],
        "Along the grid": [
            Plot(y=y, x=key) for key in numeric_labels if len(numeric_labels[key]) > 2 for y in (score, "energy")
        ],
    }


def _build_plots_section(title: str, plots: Sequence[Plot], points: list[StoredPoint], file_prefix: str) -> Section:
    drawn_figures, notes = [], []
    for plot in plots:
        if name := find_missing_name(plot, points):
            available_names = points[0].variables if name == plot.y else [*COST_AXES, *points[0].labels]
            notes.append(f"The runs have no {name} to plot ({suggest_name(name, available_names)}).")
            continue
        plot_figures = list(itertools.islice(generate_figures(plot, points, file_prefix), MAX_PANELS + 1))
        drawn_figures += plot_figures[:MAX_PANELS]
        if len(plot_figures) > MAX_PANELS:
            notes.append(f"Only the first {MAX_PANELS} panels of each plot are drawn; results.nc has all.")
    return Section(title, " ".join(dict.fromkeys(notes)), figures=drawn_figures)
