"""Write gains in instruments' file formats. The layouts follow the vendors' manuals and exported files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from hil.arrays import Complexes, Floats

SweepFormatter = Callable[[Floats, Complexes], str]
"""Formats frequencies and their gains as a file's text. The file's other traces contain different values."""


def _format_rows(frequencies: Floats, traces: list[Complexes], value_format: str, separator: str, end: str = "") -> str:
    columns = [frequencies]
    for trace in traces:
        first_component = {"ri": trace.real, "ma": np.abs(trace), "db": 20 * np.log10(np.abs(trace))}[value_format]
        columns += [first_component, trace.imag if value_format == "ri" else np.angle(trace, deg=True)]
    line = separator.join(["%.10g"] * len(columns)) + end + "\n"
    return line * len(frequencies) % tuple(np.column_stack(columns).ravel().tolist())


def create_keysight_formatter(value_format: str, header_template: str) -> SweepFormatter:
    return lambda frequencies_hz, gains: (
        "!CSV A.01.01\n!Keysight Technologies,N5222B,MY000,A.13.95\n!Source: Standard\n\nBEGIN CH1_DATA\n"
        f"Freq(Hz),{header_template.format('S11')},{header_template.format('S21')}\n"
        f"{_format_rows(frequencies_hz, [gains * 0 + 0.1, gains], value_format, ',')}END\n\n"
    )


def create_rohde_schwarz_formatter(value_format: str, header_template: str) -> SweepFormatter:
    return lambda frequencies_hz, gains: (
        f"# Version 1.00\n#\nfreq[Hz];{header_template.format('Trc1_S11')};{header_template.format('Trc2_S21')};\n"
        + _format_rows(frequencies_hz, [gains * 0 + 0.1, gains], value_format, ";", ";")
    )


def create_two_port_formatter(value_format: str) -> SweepFormatter:
    """Return a two-port Touchstone formatter. Each line contains S11, S21, S12 and S22."""
    return lambda frequencies_hz, gains: (
        f"! A two-port\n# GHz S {value_format.upper()} R 50\n"
        + _format_rows(
            frequencies_hz / 1e9, [gains * 0 + 0.1, gains, gains * 0 + 0.2, gains * 0 + 0.3], value_format, " "
        )
    )


def format_four_port(frequencies_hz: Floats, gains: Complexes) -> str:
    """Format a four-port Touchstone file. Each line is a matrix row, so S21 starts the second line."""
    other_entries = " ".join(["-1.23456789e-02 9.87654321e-02"] * 3)
    return "# Hz S RI R 50\n" + "".join(
        f"{frequency:.0f} 0.1 0 {other_entries}\n {gain.real:.9e} {gain.imag:.9e} {other_entries}\n 0.2 "
        f"0 {other_entries}\n 0.3 0 {other_entries}\n"
        for frequency, gain in zip(frequencies_hz.tolist(), gains.tolist(), strict=True)
    )


SWEEP_FORMATTERS: dict[str, SweepFormatter] = {
    "keysight_db.csv": create_keysight_formatter("db", "{0}(DB),{0}(DEG)"),
    "keysight_ri.csv": create_keysight_formatter("ri", "{0}(REAL),{0}(IMAG)"),
    "keysight_displayed.csv": create_keysight_formatter("db", "{0} Log Mag(dB),{0} Phase(°)"),
    "rohde_schwarz_db.csv": create_rohde_schwarz_formatter("db", "db:{0};ang:{0}"),
    "rohde_schwarz_ri.csv": create_rohde_schwarz_formatter("ri", "re:{0};im:{0}"),
    "rohde_schwarz_zva.csv": create_rohde_schwarz_formatter("ma", "mag{0};ang{0}"),
    "touchstone_ri.s2p": create_two_port_formatter("ri"),
    "touchstone_db.s2p": create_two_port_formatter("db"),
    "touchstone_ma.s2p": create_two_port_formatter("ma"),
    "touchstone.s4p": format_four_port,
}
"""Formatters by file name. Each writes the gains as the trace S21."""


def write_sweeps(output_directory: Path, format_name: str, frequencies_hz: Floats, gains: Complexes) -> Path:
    """Write gains of shape (placements, states, frequencies), and return the files' pattern."""
    suffix = Path(format_name).suffix
    for placement, state in np.ndindex(gains.shape[:2]):
        path = output_directory / f"rx_{placement}" / f"{state}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            SWEEP_FORMATTERS[format_name](frequencies_hz, gains[placement, state]), encoding="latin-1", newline="\r\n"
        )
    return output_directory / "rx_{placement}" / f"{{state}}{suffix}"
