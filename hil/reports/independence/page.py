"""The analysis as one HTML page."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import chndtr

from hil.arrays import compute_power
from hil.channel.independence import Analysis
from hil.channel.independence.samples import get_pair_values
from hil.reports.independence.sections import build_analysis_sections
from hil.reports.page import Section, create_plot, use_plot_style, write_page

MAX_TICKS = 16
MAX_PLOTTED_EIGENVALUES = 32
MAX_PLOTTED_RICIAN_FACTOR = 1e3


def write_report(path: Path | str, analysis: Analysis, name: str) -> None:
    """Write the page for `analysis` to `path`. `name` identifies the survey in the title."""
    plots = {
        "correlations": [_plot_heat_map, _plot_histogram],
        "summation": [_plot_diversity],
        "structure": [
            _plot_eigenvalues,
            *[_plot_fading] * bool(analysis.fading),
            *[_plot_distances] * bool(analysis.correlation_by_distance),
        ],
    }
    with use_plot_style():
        sections = [
            Section(
                section.title,
                section.text,
                section.table,
                [plot(analysis) for plot in plots.get(topic, [])],
                warnings=section.warnings,
                command=section.command,
            )
            for topic, section in build_analysis_sections(analysis).items()
        ]
    level = analysis.survey.level or "From another instrument's file."
    write_page(Path(path), f"Mirror states in {name}", [level], sections)


def _plot_heat_map(analysis: Analysis) -> Figure:
    figure, axes = create_plot("Correlation between states", "state", "state")
    states = analysis.overall_verdict.states
    image = axes.imshow(analysis.correlations, vmin=0, vmax=1, interpolation="none" if len(states) <= 256 else None)
    ticks = range(0, len(states), 1 if len(states) <= MAX_TICKS else -(-len(states) // 8))
    labels = [str(states[tick]) for tick in ticks]
    axes.set_xticks(ticks, labels, fontsize=7)
    axes.set_yticks(ticks, labels, fontsize=7)
    axes.grid(False)
    color_bar = figure.colorbar(image, cax=axes.inset_axes((1.05, 0, 0.05, 1)), label="correlation (red: the margin)")
    color_bar.ax.axhline(analysis.margin, color="C3")
    return figure


def _plot_histogram(analysis: Analysis) -> Figure:
    figure, axes = create_plot("All pairs of states", "correlation", "pairs")
    counts, edges = np.histogram(get_pair_values(analysis.correlations), bins=50, range=(0, 1))
    axes.stairs(counts, edges, fill=True, label="this survey")
    if analysis.effective_count.samples >= 2:
        # The squared correlation of independent states is Beta(1, samples - 1).
        survival_probabilities = (1 - edges**2) ** (analysis.effective_count.samples - 1)
        axes.stairs(-np.diff(survival_probabilities) * counts.sum(), edges, color="C1", label="independent states")
    axes.axvline(analysis.margin, color="C3", label="margin")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _plot_diversity(analysis: Analysis) -> Figure:
    figure, axes = create_plot("MSE gain over one state", "number of states", "gain (dB)")
    best_subsets = analysis.best_for_summation
    sizes = [len(subset.states) for subset in best_subsets]
    errors_db = [subset.gain_error_db for subset in best_subsets]
    axes.errorbar(
        sizes, [subset.gain_db for subset in best_subsets], errors_db, fmt="o-", label="this survey, held out"
    )
    axes.plot(sizes, [subset.model_gain_db for subset in best_subsets], "s--", label="independent model")
    if recommended := analysis.recommended:
        axes.plot(
            len(recommended.states),
            recommended.gain_db,
            "ko",
            markersize=13,
            fillstyle="none",
            label="offered as candidates",
        )
    axes.set_xticks(sizes)
    axes.legend()
    return figure


def _plot_eigenvalues(analysis: Analysis) -> Figure:
    figure, axes = create_plot("Eigenvalues of the covariance", "eigenvalue, largest first", "share of the power (dB)")
    rank = analysis.rank
    power_fractions = np.maximum(rank.eigenvalues[:MAX_PLOTTED_EIGENVALUES], rank.threshold / 100)
    axes.plot(np.arange(1, len(power_fractions) + 1), 10 * np.log10(power_fractions), "o", markersize=4)
    if analysis.survey.repeat_count > 1:
        axes.axhline(10 * np.log10(rank.threshold), color="C3", label="threshold for the rank")
        axes.legend(loc="center right", frameon=True)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _plot_fading(analysis: Analysis) -> Figure:
    figure, axes = create_plot("Fading", "power over its mean (dB)", "CDF")
    powers = compute_power(analysis.samples.rows)
    level_db = np.linspace(-30, 10, 81)
    level = 10 ** (level_db / 10)
    empirical_cdf = np.searchsorted(np.sort(powers / powers.mean(axis=0), axis=None), level) / powers.size
    axes.plot(level_db, np.where(empirical_cdf > 0, empirical_cdf, np.nan), ".", label="this survey")
    axes.plot(level_db, -np.expm1(-level), label="Rayleigh")
    if analysis.fading and analysis.fading.model == "rician":
        factor = min(analysis.fading.rician_factor, MAX_PLOTTED_RICIAN_FACTOR)
        axes.plot(level_db, chndtr(2 * (factor + 1) * level, 2, 2 * factor), label=f"Rician, factor {factor:.3g}")
    axes.set(ylim=(1e-3, 1.5), yscale="log", yticks=[1e-3, 0.01, 0.1, 1], yticklabels=["0.001", "0.01", "0.1", "1"])
    axes.minorticks_off()
    axes.legend()
    return figure


def _plot_distances(analysis: Analysis) -> Figure:
    figure, axes = create_plot("Correlation against Hamming distance", "mirrors that differ", "correlation")
    distances, means, lowest, highest = np.array(
        [
            (statistics.distance, statistics.mean, statistics.minimum, statistics.maximum)
            for statistics in analysis.correlation_by_distance
        ]
    ).T
    axes.vlines(distances, lowest, highest, alpha=0.3, linewidth=8, label="lowest to highest")
    axes.plot(distances, means, "o-", label="mean")
    axes.axhline(analysis.margin, color="C3", label="margin")
    axes.set(xticks=distances, ylim=(0, 1.02))
    axes.legend(loc="best", frameon=True)
    return figure
