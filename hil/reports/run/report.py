"""The report of one run, or of several side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hil.metrics import Metric
from hil.reports.descriptions import describe_trainer
from hil.reports.exports import write_report_files
from hil.reports.file_names import join_stem, slugify
from hil.reports.labels import (
    COST_AXES,
    describe_level,
    flatten_settings,
    format_axis_label,
    format_inline_label,
    label_directories,
)
from hil.reports.line_styles import SCHEME_KINDS, LineStyle, assign_line_styles
from hil.reports.page import (
    InlineCodeText,
    Page,
    Section,
    add_legend_below,
    create_plot,
    escape_figure_text,
    use_plot_style,
    uses_perfect_csi,
)
from hil.reports.paper_figures import MARKERS_PER_LINE, Curve, create_paper_figure, scale_cost_axis, subsample_indices
from hil.reports.run.channel_plots import CHANNEL_TEXT, plot_channel
from hil.reports.run.legend_labels import label_runs
from hil.reports.run.metric_plots import build_metric_sections
from hil.reports.run.overview import NO_PROBLEMS, build_overview, get_final_score
from hil.results.runs import COST_METRICS, Run

ASSUMPTIONS = (
    "The downlink and side information (means, variances, the common offset and scale, precoders, and buffers such "
    "as batch-norm statistics) are taken as ideal, except for any downlink noise in the settings. A time unit is the "
    "time to send one model, with one value in each symbol, and each broadcast of the model counts as one. Channel "
    "uses, air time and energy cover the uplink, including soundings. Power units are those in which the bench gives "
    "the devices' budgets, and cannot be compared with watts."
)
ERROR_TEXT = (
    "The error power of the estimated mean update, over the power of the true one. The prediction assumes that the "
    "devices' updates are uncorrelated, which real ones are not, so the two can differ."
)
EXCLUDED_METRICS = {
    *COST_AXES,
    "fault",
    "accuracy",
    "nmse_db",
    "predicted_nmse_db",
    "estimated_nmse_db",
    "likely_nmse_db",
    "senders",
    "states",
    "turns",
}
"""The metrics that the generic section of metrics omits."""
MAX_DETAILED_RUNS = 4
"""The maximum run count for which a report includes each run's detail sections."""
ACCURACY, LOSS = Metric("accuracy", unit="%", label="Test accuracy"), Metric("loss", label="Test loss")
COST_FORMATS = (",.1f", ",.0f", ".3g", ".3g")
MAX_NMSE_DB = 200
"""An NMSE of this magnitude or more represents an unbounded error or an exact sum, and is not plotted."""

RunsByName = dict[str, Run]


def write_run_report(runs: Sequence[Run], path: Path) -> None:
    """Write the report of `runs` to `path`. A comparison's figures are also exported as PDF files beside it."""
    write_report_files(build_run_page(runs), path)


def build_run_page(runs: Sequence[Run]) -> Page:
    with use_plot_style():
        sections = build_run_sections(runs)
    title = f"airsum: {next(iter(_name_runs(runs)))}" if len(runs) == 1 else f"airsum: {len(runs)} runs"
    has_perfect_csi = uses_perfect_csi(run.summary["bench"] for run in runs)
    return Page(title, [run.summary["level"] for run in runs], sections, has_perfect_csi)


def build_run_sections(runs: Sequence[Run], file_prefix: str = "") -> list[Section]:
    """Return the report's sections; call it inside `use_plot_style()`. `file_prefix` prefixes the PDF file names."""
    runs_by_name = _name_runs(runs)
    score_metric = ACCURACY if any("accuracy" in run.table.columns for run in runs) else LOSS

    def plot_metric(x_name: str, y_name: str) -> list[Figure]:
        return list(
            _plot_comparison(runs_by_name, x_name, y_name, file_prefix)
            if len(runs) > 1
            else _plot_run(runs[0], x_name, y_name)
        )

    has_waited = any((run.series("elapsed_s") > run.series("air_time_s")).any() for run in runs)
    omitted_costs = ("channel_uses",) if has_waited else ("channel_uses", "elapsed_s")
    learning_figures = [
        figure for cost in COST_AXES if cost not in omitted_costs for figure in plot_metric(cost, score_metric)
    ]
    error_figures = [*plot_metric("round", "nmse_db"), *plot_metric("round", "energy")]
    sections = [
        *([_summarize_run(runs[0])] if len(runs) == 1 else _summarize_comparison(runs_by_name, score_metric)),
        Section(score_metric.label, "" if learning_figures else "No round was scored.", figures=learning_figures),
        Section("Aggregation error and energy", ERROR_TEXT, figures=error_figures),
    ]
    if len(runs) == 1:
        sections.append(Section("Totals", table=_build_result_table(runs_by_name, score_metric), footnote=ASSUMPTIONS))
    detail_sections = []
    for name, run in runs_by_name.items() if len(runs) <= MAX_DETAILED_RUNS else ():
        detail_sections += _build_detail_sections(run, f": {name}" if len(runs) > 1 else "")
    return [
        *sections,
        *(replace(section, is_detail=True) for section in (*detail_sections, _build_settings_section(runs_by_name))),
    ]


def _name_runs(runs: Sequence[Run]) -> RunsByName:
    return dict(
        zip(label_directories([run.run_directory or Path(run.summary["scheme"]) for run in runs]), runs, strict=True)
    )


def _summarize_run(run: Run) -> Section:
    overview = build_overview(run)
    items = [overview.result, overview.cost, *[NO_PROBLEMS] * (not overview.problems), *overview.notes]
    return Section("Result", items=items, warnings=list(map(InlineCodeText, overview.problems)))


def _summarize_comparison(runs_by_name: RunsByName, score_metric: Metric) -> list[Section]:
    overviews = {name: build_overview(run) for name, run in runs_by_name.items()}
    problems = [f"{name}: {problem}" for name, overview in overviews.items() for problem in overview.problems]
    notes = [f"{name}: {note}" for name, overview in overviews.items() for note in overview.notes]
    return [
        Section("Result", table=_build_result_table(runs_by_name, score_metric), footnote=ASSUMPTIONS),
        Section("Problems and notes", "" if problems else NO_PROBLEMS, warnings=problems, items=notes),
    ]


def _build_result_table(runs_by_name: RunsByName, score_metric: Metric) -> list[list[object]]:
    """Return a header and one row per run. A cost's unit is in the header if all runs share it, else in each cell."""
    costs = {name: [run.table.get_metric(cost) for cost in COST_METRICS] for name, run in runs_by_name.items()}
    first_costs = next(iter(costs.values()))
    mixed_unit_flags = [len({metric.unit for metric in column}) > 1 for column in zip(*costs.values(), strict=True)]
    table: list[list[object]] = [["Run", score_metric.label, "Rounds", "Scheme", "Level"]]
    table[0] += [
        cost.label if has_mixed_units else format_axis_label(cost)
        for cost, has_mixed_units in zip(first_costs, mixed_unit_flags, strict=True)
    ]
    table[0].append("Participants")
    for name, run in runs_by_name.items():
        summary, round_count = run.summary, run.table.round_count
        status = {"finished": "", "diverged": " (diverged)"}.get(summary["status"], " (unfinished)")
        totals = [
            f"{run.series(cost)[-1] if round_count else 0:{number_format}}" + f" {cost.unit}" * has_mixed_units
            for cost, number_format, has_mixed_units in zip(costs[name], COST_FORMATS, mixed_unit_flags, strict=True)
        ]
        participants = f"{run.series('participants').mean() if round_count else 0:.4g} of {summary['devices']}"
        row = [name, _format_score(run, score_metric), f"{round_count}{status}", summary["scheme"], summary["level"]]
        table.append([*row, *totals, participants])
    return table


def _format_score(run: Run, score_metric: Metric) -> str:
    accuracy, loss = get_final_score(run, ACCURACY), get_final_score(run, LOSS)
    if run.summary["status"] == "diverged":
        return "diverged"
    if accuracy is not None and score_metric is ACCURACY:
        return f"{accuracy:.1%}"
    return "not measured" if loss is None else f"{'loss ' * (score_metric is ACCURACY)}{loss:.4g}"


def _get_display_metric(run: Run, name: str) -> Metric:
    return {ACCURACY: ACCURACY, LOSS: LOSS}.get(Metric(name)) or run.table.get_metric(name)


def _build_curve(run: Run, x_name: str, y_name: str, label: str, line_style: LineStyle) -> Curve | None:
    """Return the curve of `y_name` against `x_name`, or None if no point is plottable or the energy is all zero."""
    x, y = run.series(x_name), run.series(y_name) * (100 if y_name == ACCURACY else 1)
    drawable_mask = np.abs(y) < MAX_NMSE_DB if y_name.endswith("nmse_db") else np.isfinite(y)
    indices = subsample_indices(drawable_mask & (x > 0))
    if not len(indices) or (y_name == "energy" and not y[indices].any()):
        return None
    return Curve(label, line_style, x[indices], y[indices], note="(diverged)" * (run.summary["status"] == "diverged"))


def _plot_run(run: Run, x_name: str, y_name: str) -> Iterator[Figure]:
    """Yield the figure of `y_name` against `x_name`, if it has values.

    The plot of the NMSE also shows the predicted and the estimated NMSE.
    """
    scheme_kind = run.summary["scheme"]
    curve_specs = [("actual", y_name, assign_line_styles({scheme_kind: scheme_kind})[scheme_kind])]
    if y_name == "nmse_db":
        estimate_name = "likely_nmse_db" if "likely_nmse_db" in run.table.columns else "estimated_nmse_db"
        curve_specs = [  # The actual NMSE is plotted last, so that it has the highest z-order.
            ("estimated", estimate_name, LineStyle(len(SCHEME_KINDS) + 1)),
            ("predicted", "predicted_nmse_db", LineStyle(len(SCHEME_KINDS))),
            *curve_specs,
        ]
    if curves := list(
        filter(None, (_build_curve(run, x_name, name, label, line_style) for label, name, line_style in curve_specs))
    ):
        x_metric, y_metric = _get_display_metric(run, x_name), _get_display_metric(run, y_name)
        figure = _create_single_run_figure(
            f"{y_metric.label} against {format_inline_label(x_metric)}",
            (format_axis_label(x_metric), format_axis_label(y_metric)),
            curves,
        )
        _format_x_axis(figure, x_name, curves)
        yield figure


def _plot_comparison(runs_by_name: RunsByName, x_name: str, y_name: str, file_prefix: str) -> Iterator[Figure]:
    """Yield one figure for each pair of units, so that different units never share an axis."""
    line_styles = assign_line_styles({name: run.summary["scheme"] for name, run in runs_by_name.items()})
    labels = label_runs(runs_by_name)
    curves_by_units: dict[tuple[str, str], dict[str, Curve]] = {}
    for name, run in runs_by_name.items():
        if curve := _build_curve(run, x_name, y_name, labels[name], line_styles[name]):
            units = _get_display_metric(run, x_name).unit, _get_display_metric(run, y_name).unit
            curves_by_units.setdefault(units, {})[name] = curve
    for curves in curves_by_units.values():
        x_metric, y_metric = (_get_display_metric(runs_by_name[next(iter(curves))], name) for name in (x_name, y_name))
        heading = f"{y_metric.label} against {format_inline_label(x_metric)}"
        level_description = "; ".join(
            dict.fromkeys(describe_level(runs_by_name[name].summary["level"]) for name in curves)
        )
        caption = f"Single runs ({level_description})."
        if omitted_names := [name for name in runs_by_name if name not in curves]:
            reason = "In other units, or without values" if len(curves_by_units) > 1 else "No values"
            caption += f" {reason}: {', '.join(omitted_names)}."
        figure = create_paper_figure(
            heading, "", (format_axis_label(x_metric), format_axis_label(y_metric)), list(curves.values()), caption
        )
        unit = (x_metric if x_metric == "energy" else y_metric).unit * (len(curves_by_units) > 1)
        figure.file_stem = join_stem([file_prefix, slugify(heading), slugify(unit)])
        _format_x_axis(figure, x_name, list(curves.values()))
        yield figure


def _format_x_axis(figure: Figure, x_name: str, curves: list[Curve]) -> None:
    axes = figure.axes[0]
    scale_cost_axis(axes, curves)
    if axes.get_xscale() == "linear":
        axes.set_xlim(left=0)
        if x_name == "round":
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _create_single_run_figure(heading: str, axis_labels: tuple[str, str], curves: list[Curve]) -> Figure:
    """Plot `curves` in half the time of `create_paper_figure`, because every run blocks on its report."""
    figure, axes = create_plot(heading, *axis_labels)
    for curve in curves:
        marker_interval = 1 + len(curve.x) // (4 * MARKERS_PER_LINE)
        axes.plot(curve.x, curve.y, markersize=3.5, markevery=marker_interval, **curve.line_style.options)  # type: ignore[arg-type]
    if len(curves) > 1 or curves[0].label != "actual":
        add_legend_below(axes, [escape_figure_text(curve.label) for curve in curves])
    return figure


def _build_detail_sections(run: Run, title_suffix: str) -> list[Section]:
    sections = build_metric_sections(
        run.table,
        EXCLUDED_METRICS,
        f"{_describe_transmitter_sharing(run)} {describe_trainer(run.summary)}",
        title_suffix,
    )
    if figures := plot_channel(run.snapshot):
        sections.insert(0, Section(f"Channel and power{title_suffix}", CHANNEL_TEXT, figures=figures))
    return sections


def _describe_transmitter_sharing(run: Run) -> str:
    """Describe how the devices of `run` shared transmitters, and which sums were over the air or on the host."""
    device_count, transmitter_count = run.summary["devices"], run.summary["transmitters"]
    turn_count = int(np.fmax.reduce(run.series("turns"), initial=1))
    if turn_count == 1:
        return "Every device that sent had a transmitter of its own."
    in_air_text = (
        "No addition happened in the air"
        if transmitter_count == 1
        else f"Only the additions among the devices of one turn, {transmitter_count} at most, happened in the air"
    )
    return (
        f"{device_count} devices shared {transmitter_count} transmitter{'s' * (transmitter_count > 1)} "
        f"in up to {turn_count} turns, device k on transmitter k mod {transmitter_count}. "
        f"{in_air_text}; the host added the turns."
    )


def _build_settings_section(runs_by_name: RunsByName) -> Section:
    settings_per_run = [
        dict(
            flatten_settings(
                run.summary["experiment"] | {key: run.summary[key] for key in ("bench", "link", "versions")}
            )
        )
        for run in runs_by_name.values()
    ]
    keys = dict.fromkeys(
        key for run_settings in settings_per_run for key, value in run_settings.items() if value is not None
    )
    rows = [[key, *(f"{run_settings.get(key, '')!s:.200}" for run_settings in settings_per_run)] for key in keys]
    if len(runs_by_name) == 1:
        return Section("Settings", table=[["Key", "Value"], *rows])
    differing_rows = [row for row in rows if len(set(row[1:])) > 1]
    has_unequal_powers = any("power" in row[0] and row[0].startswith("bench.") for row in differing_rows)
    text = "The benches' powers differ, so these runs are not compared on equal terms." if has_unequal_powers else ""
    return Section("Settings that differ", text, [["Key", *runs_by_name], *differing_rows])
