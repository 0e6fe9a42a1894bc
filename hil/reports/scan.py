"""The tables and the page of a scan."""

from pathlib import Path

from hil.channel.occupancy import BUSY_DUTY_CYCLE, Occupancy, Signal


def format_megahertz(frequency_hz: float) -> str:
    return f"{frequency_hz / 1e6:.10g}"


def build_channel_table(occupancy: Occupancy) -> list[list[str]]:
    rows = [["Carrier (MHz)", "Busy", "Mean level (dBFS)"]]
    for channel in occupancy.channels:
        rows.append([format_megahertz(channel.carrier_hz), f"{channel.duty_cycle:.1%}", f"{channel.mean_dbfs:.1f}"])
    return rows


def describe_occupancy(occupancy: Occupancy) -> list[str]:
    """Return sentences on the noise floor, the detected signals and the suggested carriers."""
    lines = [
        f"The noise floor is {occupancy.noise_dbfs:.1f} dBFS.",
        *(_describe_signal(signal, occupancy) for signal in occupancy.signals),
    ]
    if not occupancy.signals:
        lines.append("No signal stands out from it.")
    if clipped_count := sum(channel.clipped for channel in occupancy.channels):
        lines.append(
            f"The receiver clipped on {clipped_count} of the channels, so signals there may look wider than they are."
        )
    carriers_text = ", ".join(f"{format_megahertz(carrier_hz)}e6" for carrier_hz in occupancy.suggested_hz)
    if not _has_free_channel(occupancy):
        return [
            *lines,
            f"No channel is free. The least busy has carrier_hz: {carriers_text}. Try another band as well.",
        ]
    return [*lines, f"Suggested values of carrier_hz: {carriers_text}. Check that you are allowed to transmit there."]


def _has_free_channel(occupancy: Occupancy) -> bool:
    best_channel = next(channel for channel in occupancy.channels if channel.carrier_hz == occupancy.suggested_hz[0])
    return best_channel.duty_cycle <= BUSY_DUTY_CYCLE


def _describe_signal(signal: Signal, occupancy: Occupancy) -> str:
    reaches_edge = signal.from_hz < occupancy.frequencies_hz[0] or signal.to_hz > occupancy.frequencies_hz[-1]
    return (
        f"A signal from {signal.from_hz / 1e6:.2f} to {signal.to_hz / 1e6:.2f} MHz is on for {signal.duty_cycle:.1%} "
        f"of the time, at {signal.level_dbfs:.0f} dBFS."
    ) + " It reaches the edge of the scanned band, and may be wider." * bool(reaches_edge)


def write_scan_page(path: Path, level: str, occupancy: Occupancy, conditions_text: str) -> None:
    from hil.reports.line_styles import COLOURS
    from hil.reports.page import Section, add_legend_below, create_plot, use_plot_style, write_page

    frequencies_mhz = occupancy.frequencies_hz / 1e6
    with use_plot_style():
        duty_figure, duty_axes = create_plot("Occupancy", "Frequency (MHz)", "Busy (% of the time)")
        duty_axes.fill_between(frequencies_mhz, 100 * occupancy.duty_cycles, step="mid", color=COLOURS[2])
        suggested_mhz = [carrier_hz / 1e6 for carrier_hz in occupancy.suggested_hz]
        duty_axes.plot(suggested_mhz, [0] * len(suggested_mhz), "^", color=COLOURS[3], markersize=9, clip_on=False)
        duty_axes.set_ylim(0, min(max(110 * float(occupancy.duty_cycles.max()), 2), 100))
        add_legend_below(
            duty_axes, ["busy", "suggested carriers" if _has_free_channel(occupancy) else "least busy carrier"]
        )
        level_figure, level_axes = create_plot("Spectrum", "Frequency (MHz)", "Level (dBFS in a channel's width)")
        level_axes.plot(
            frequencies_mhz, occupancy.peak_dbfs.clip(occupancy.noise_dbfs - 3), color=COLOURS[-1], linewidth=0.8
        )
        level_axes.plot(frequencies_mhz, occupancy.mean_dbfs.clip(occupancy.noise_dbfs - 3), color=COLOURS[0])
        level_axes.axhline(occupancy.noise_dbfs, color=COLOURS[1], linestyle=":", linewidth=1)
        add_legend_below(level_axes, ["peak", "mean", "noise floor"])
        for axes in (duty_axes, level_axes):
            axes.ticklabel_format(useOffset=False)
    sections = [
        Section(
            "What was heard", conditions_text, items=describe_occupancy(occupancy), figures=[duty_figure, level_figure]
        ),
        Section("Channels", table=build_channel_table(occupancy)),
    ]
    write_page(path, "airsum scan", [level], sections)
