"""The figures and pictures of docs/papers.md, from the output directories of the shipped sweeps.

usage: python benchmarks/paper_claims.py RESULTS [--pictures docs/pictures]

RESULTS contains one directory for each sweep, named like its file: mirror-fig2a, noma-fig4, equal-cost, and so on.
"""

import argparse
import itertools
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hil.reports.page import use_plot_style
from hil.reports.sweep.plots import generate_figures
from hil.results.sweep.reader import open_sweep
from hil.results.sweep.statistics import compute_paired_differences, estimate_mean, interpolate_at_cost, summarize_runs

PHASE_LABELS = [f"N = {phase_count}" for phase_count in (2, 3, 4, 5)]
BASELINE_LABELS = [f"benchmark 1 at {threshold}" for threshold in (0.1, 0.5, 1.0)]
PLOT_COUNTS = {
    "mirror-fig2a": 1,
    "mirror-fig2b": 1,
    "noma-fig4": 2,
    "noma-fig5": 1,
    "noma-fig6": 2,
    "noma-fig7": 1,
    "equal-cost": 1,
}


def format_interval(samples, digits=2):
    """Format the mean of `samples` and the half-width of its confidence interval."""
    statistic = estimate_mean([samples])
    return f"{statistic.mean:.{digits}f} ± {statistic.high - statistic.mean:.{digits}f}"


def format_geometric_interval(samples):
    """Format the geometric mean of `samples` and its confidence interval."""
    statistic = estimate_mean([samples], geometric=True)
    return f"{statistic.mean:.3g} ({statistic.low:.3g} to {statistic.high:.3g})"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def index_points_by_label(sweep):
    return {", ".join(map(str, point.labels.values())): point for point in sweep.points}


def get_accuracy_percent(point, time_units):
    return 100 * interpolate_at_cost(point, "accuracy", "time_units", time_units)


def compute_accuracy_gain(first, second, time_units, second_time_units=None):
    """Return the accuracy of `first` minus that of `second`, in percentage points, paired by seed."""
    return compute_paired_differences(
        first,
        get_accuracy_percent(first, time_units),
        second,
        get_accuracy_percent(second, second_time_units or time_units),
    )


def report_figure_2(sweep):
    points = index_points_by_label(sweep)
    for label, point in points.items():
        accuracies = (format_interval(get_accuracy_percent(point, time_units), 1) for time_units in (30, 70, 150))
        print_row(label, len(point.seeds), *accuracies, f"{summarize_runs(point, 'participants').mean():.1f}")
    print("Lead over benchmark 1 at 0.1, 0.5 and 1.0, at 150 time units:")
    for label in (*PHASE_LABELS, "1 chosen state", "2 chosen states"):
        print_row(
            label,
            *(
                format_interval(compute_accuracy_gain(points[label], points[baseline], 150), 1)
                for baseline in BASELINE_LABELS
            ),
        )
    print("Lead of N = 2 over benchmark 1 at 0.5:")
    print_row(
        *(
            f"{time_units}: "
            + format_interval(compute_accuracy_gain(points["N = 2"], points[BASELINE_LABELS[1]], time_units), 1)
            for time_units in range(30, 151, 20)
        )
    )
    print("One more phase, at 30, 45, 70 and 150 time units, and after 24 rounds each:")
    for phase_count, (fewer_phases, more_phases) in enumerate(itertools.pairwise(PHASE_LABELS), 2):
        equal_time_gains = (
            format_interval(compute_accuracy_gain(points[more_phases], points[fewer_phases], time_units))
            for time_units in (30, 45, 70, 150)
        )
        print_row(
            more_phases,
            *equal_time_gains,
            format_interval(
                compute_accuracy_gain(
                    points[more_phases], points[fewer_phases], 24 * (phase_count + 2), 24 * (phase_count + 1)
                )
            ),
        )
    for label in PHASE_LABELS:
        print_row(label, "NMSE (dB)", format_interval(summarize_runs(points[label], "nmse_db")))
    print_row(
        "1 chosen state minus error-free",
        format_interval(compute_accuracy_gain(points["1 chosen state"], points["error-free"], 150)),
    )
    print_row(
        "N = 2 minus error-free, 50 rounds",
        format_interval(compute_accuracy_gain(points["N = 2"], points["error-free"], 150, 100)),
    )


def report_noma_training(sweep, reference):
    """Print mean accuracies and the energy by the paper's (13), each also relative to the point `reference`."""
    points = index_points_by_label(sweep)

    def get_metrics(point):
        return (
            100 * summarize_runs(point, "train_accuracy"),
            100 * summarize_runs(point, "accuracy"),
            summarize_runs(point, "shannon_energy", "total"),
        )

    reference_metrics = get_metrics(points[reference])
    print_row("", "seeds", "training", "difference", "test", "difference", "energy (mJ)", "ratio", "raw BER (%)")
    for label, point in points.items():
        training, test, energy = get_metrics(point)
        differences = (
            format_interval(training - reference_metrics[0]),
            format_interval(test, 1),
            format_interval(test - reference_metrics[1]),
        )
        raw_ber = format_interval(100 * summarize_runs(point, "raw_ber"), 1)
        print_row(
            label,
            len(training),
            format_interval(training, 1),
            *differences,
            format_geometric_interval(1e3 * energy),
            format_geometric_interval(energy / reference_metrics[2]),
            raw_ber,
        )


def report_bit_errors(sweep):
    for label, point in index_points_by_label(sweep).items():
        rates = [100 * summarize_runs(point, "raw_ber", device) for device in range(3)]
        print_row(
            label,
            *(format_interval(device_rates, 1) for device_rates in rates),
            "farther minus nearer",
            *map(format_interval, np.diff(rates, axis=0)),
        )


def report_equal_cost(sweep):
    for csi_mode in ("perfect", "pilots"):
        points = [point for point in sweep.points if point.labels["bench.channel_knowledge"] == csi_mode]
        for point in points:
            round_counts = point.reduce_runs(lambda block: np.isfinite(block).sum(axis=(1, 2)), "time_units")
            costs = (
                f"{round_counts.mean():.0f} rounds",
                format_interval(interpolate_at_cost(point, "energy", "time_units", 150), 0),
            )
            print_row(
                csi_mode,
                point.labels["scheme"],
                format_interval(get_accuracy_percent(point, 150), 1),
                format_interval(compute_accuracy_gain(point, points[0], 150), 1),
                *costs,
            )


def report_mse(sweep):
    for label, point in index_points_by_label(sweep).items():
        print_row(label, len(point.seeds), format_interval(summarize_runs(point, "mse"), 3))


def save_plots(sweep, name, output_directory):
    """Save the plots of `sweep` under its title, since they are shown without its report."""
    all_figures = (figure for plot in sweep.manifest.plots for figure in generate_figures(plot, sweep.points))
    for number, figure in enumerate(itertools.islice(all_figures, PLOT_COUNTS[name]), 1):
        axes = figure.axes[0]
        axes.set_title("\n".join([sweep.manifest.title, *axes.get_title().split("\n")[1:]]), fontsize=9)
        figure.savefig(output_directory / f"{name}-{number}.svg", metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--pictures", type=Path, help="save each sweep's plots in this directory")
    arguments = parser.parse_args()
    analyses = {
        "mirror-fig2a": report_figure_2,
        "mirror-fig2b": report_figure_2,
        "mse-phases": report_mse,
        "noma-fig4": lambda sweep: report_noma_training(sweep, "dynamic"),
        "noma-fig5": report_bit_errors,
        "noma-fig6": lambda sweep: report_noma_training(sweep, "0.6"),
        "noma-fig7": lambda sweep: report_noma_training(sweep, "25"),
        "equal-cost": report_equal_cost,
    }
    with ExitStack() as stack, use_plot_style():
        for name in filter(lambda name: (arguments.results / name).is_dir(), analyses):
            print(f"\n## {name}")
            sweep = stack.enter_context(open_sweep(arguments.results / name))
            analyses[name](sweep)
            if arguments.pictures and name in PLOT_COUNTS:
                save_plots(sweep, name, arguments.pictures)


if __name__ == "__main__":
    main()
