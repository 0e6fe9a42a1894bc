"""Figures of a scheme's latest gains and powers."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hil.reports.page import add_legend_below, create_plot

CHANNEL_TEXT = (
    "As last estimated and planned. The states in use show their latest estimates in both plots of the gains. The "
    "other states were sounded only briefly, so their weakest gains may be off by several dB."
)
RANGE_LABELS = {"strongest_db": "strongest device", "median_db": "median", "weakest_db": "weakest"}
MAX_LABELS = 12
MAX_VECTOR_DEVICES = 500
"""With more devices, the points are rasterized, which keeps the page small."""


def plot_channel(snapshot: dict[str, Any]) -> list[Figure]:
    """Return the figures for which `snapshot` has the keys. A user's scheme may store other keys, or only some."""
    figures = []
    if isinstance(snapshot.get("candidates"), dict) and "weakest_db" in snapshot["candidates"]:
        figures.append(_plot_candidates(snapshot))
    if snapshot.keys() >= {"gains_db", "states"}:
        figures.append(_plot_gains(snapshot["gains_db"], snapshot["states"]))
    if snapshot.keys() >= {"powers", "budgets", "senders", "sent_states"}:
        figures.append(_plot_powers(snapshot))
    return figures


def _plot_candidates(snapshot: dict[str, Any]) -> Figure:
    """Plot the states in use with their latest estimates, as `_plot_gains` does, not with those of the search."""
    figure, axes = create_plot("Gains per sounded state", "Mirror state", "Power gain (dB)")
    states = np.array(snapshot["candidates"]["states"])
    ranges_db = np.array([snapshot["candidates"][key] for key in RANGE_LABELS], dtype=float)
    chosen_states = snapshot.get("states", [])
    if "gains_db" in snapshot and chosen_states:
        latest_db = np.ma.masked_invalid(np.array(snapshot["gains_db"], dtype=float))
        latest_ranges_db = np.ma.stack([latest_db.max(axis=0), np.ma.median(latest_db, axis=0), latest_db.min(axis=0)])
        unchosen_mask = ~np.isin(states, chosen_states)
        states = np.concatenate([states[unchosen_mask], chosen_states])
        ranges_db = np.hstack([ranges_db[:, unchosen_mask], latest_ranges_db.filled(np.nan)])
    axes.plot(states, ranges_db.T, ".", markersize=3)
    chosen_mask = np.isin(states, chosen_states)
    axes.plot(states[chosen_mask], ranges_db[-1, chosen_mask], "o", color="C3", fillstyle="none", markersize=8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(axes, [*RANGE_LABELS.values(), "in use"])
    return figure


def _plot_gains(gains_db: list[list[float]], states: list[int]) -> Figure:
    figure, axes = create_plot("Gains in the states in use", "Device", "Power gain (dB)")
    marker_size, is_rasterized = 4 if len(gains_db) <= 50 else 1.5, len(gains_db) > MAX_VECTOR_DEVICES
    axes.plot(np.array(gains_db, dtype=float), "o", markersize=marker_size, rasterized=is_rasterized)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(axes, [f"state {state}" for state in states[:MAX_LABELS]])
    return figure


def _plot_powers(snapshot: dict[str, Any]) -> Figure:
    figure, axes = create_plot("Power per device and phase", "Device", "Share of the device's budget")
    budget_fractions = np.array(snapshot["powers"]) / np.array(snapshot["budgets"])[:, None]
    # One polygon for each phase instead of one bar for each device: a thousand bars take seconds to draw.
    edges = (np.array(snapshot["senders"])[:, None] + [-0.4, 0.4]).ravel()
    stack_heights = np.zeros((len(edges), budget_fractions.shape[1] + 1))
    stack_heights[::2, 1:] = budget_fractions.cumsum(axis=1)
    is_rasterized = len(budget_fractions) > MAX_VECTOR_DEVICES
    for phase in range(budget_fractions.shape[1]):
        axes.fill_between(
            edges,
            stack_heights[:, phase],
            stack_heights[:, phase + 1],
            step="post",
            linewidth=0,
            rasterized=is_rasterized,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(0, 1.02)
    labels = [f"phase {phase}, state {state}" for phase, state in enumerate(snapshot["sent_states"], 1)]
    add_legend_below(axes, labels[:MAX_LABELS], column_count=3)
    return figure
