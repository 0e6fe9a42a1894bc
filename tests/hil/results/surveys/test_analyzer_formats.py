"""Touchstone, CITI, LibreVNA and MATLAB files in the forms that their writers produce."""

import re
import struct

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.results.surveys import read_survey
from hil.results.surveys.formats import read_measurements
from hil.results.surveys.selection import Selection

ROWS = "1 0.1 0 0.25 -0.5 0.3 0 0.4 0\n2 0.1 0 0.5 0.75 0.3 0 0.4 0\n"
EXPECTED_GAIN = 0.5 + 0.75j
"""S21 at 2 GHz, in every file of these tests."""
DB, DEGREES = 20 * np.log10(abs(EXPECTED_GAIN)), np.angle(EXPECTED_GAIN, deg=True)
VERSION_1 = f"# GHz S RI R 50\n{ROWS}"
VERSION_2 = (
    "[Version] 2.0\n# GHz S RI R 50\n[Number of Ports] 2\n[Two-Port Data Order] 21_12\n[Number of Frequencies] 2\n"
    f"[Network Data]\n{ROWS}[End]\n"
)
CITI = (
    "CITIFILE A.01.01\n!A comment\nNAME CH1_DATA\nVAR Freq MAG 2\nDATA S[1,1] RI\nDATA S[2,1] RI\n"
    "VAR_LIST_BEGIN\n1e9\n2e9\nVAR_LIST_END\nBEGIN\n9,9\n9,9\nEND\nBEGIN\n0.25,-0.5\n0.5,0.75\nEND\n"
)
MATRIX = np.arange(6).reshape(3, 2) + 1j


def read_gain(path, text, carrier_hz=2e9):
    path.write_text(text)
    return read_measurements(path, Selection((carrier_hz,), "S21"), ["placement", "state"]).gains.item()


VALID_FILES = {
    "options in another order.s2p": f"# R 50 RI S GHz\n{ROWS}",
    "options left out.s2p": f"#RI\n{ROWS}",
    "default options.s2p": f"#\n2 0.1 0 {abs(EXPECTED_GAIN)} {DEGREES} 0 0 0 0\n",
    "options without the parameter.s2p": f"# db MHz R50 ! A comment\n2000 0 0 {DB} {DEGREES} 0 0 0 0\n",
    "decimal commas.s2p": "! Version 1.0\n# GHz S RI R 50.0\n" + ROWS.replace(".", ","),
    "noise parameters.s2p": VERSION_1 + "! Noise\n2 0.7 0.6 69 0.38\n3 2.7 0.4 -33 0.4\n",
    "split rows.s2p": "# RI\n3 0 0 9 9\n0 0 0 0\n2 0 0 0.5 0.75\n0 0 0 0\n",
    "overlapping segments.s2p": VERSION_1 + "2 0 0 9 9 0 0 0 0\n",
    "version 2.ts": VERSION_2,
    "version 2 without end.s2p": VERSION_2.removesuffix("[End]\n"),
    "information.ts": VERSION_2.replace("[Net", "[Begin Information]\n[Maker] #1, 2\n[End Information]\n[Net"),
    "noise data.ts": VERSION_2.replace("[End]", "[Noise Data]\n1 0.7 0.6 69 0.38\n[End]"),
    "lower matrix.ts": VERSION_2.replace("[Net", "[Matrix Format] Lower\n[Net").replace(" 0.3 0", ""),
    "two traces.cti": CITI,
    "another suffix.d1": CITI.replace(" ", "  ").replace("\n", "\r\n"),
    "segment.cti": re.sub(r"(?s)VAR_LIST_B.*LIST_END", "SEG_LIST_BEGIN\nSEG 1e9 2e9 2\nSEG_LIST_END", CITI),
    "decibels.cti": CITI.replace("[2,1] RI", "[2,1] DBANGLE").replace("0.5,0.75", f"{DB},{DEGREES}"),
    "two packages.cti": CITI + CITI.replace("CH1_DATA", "MEMORY").replace("[2,1]", "[2,2]").replace("2e9", "5e9"),
    "librevna.csv": f"Frequency,S11_Magnitude,S11_Phase,S21_Magnitude,S21_Phase,\n2e9,-3,4,{DB},{DEGREES},\n",
    "linear.csv": f"Frequency,S21_Magnitude (linear),S21_Unwrapped Phase\n2e9,{abs(EXPECTED_GAIN)},{DEGREES - 720}\n",
    "all columns.csv": "Frequency,S21_Magnitude,S21_Magnitude (linear),S21_Phase,S21_Unwrapped Phase,S21_VSWR\n"
    f"2e9,{DB},{abs(EXPECTED_GAIN)},{DEGREES},{DEGREES},7\n",
    "comment that lists traces.csv": "!PARAMETER:,S11,S21\nFreq(Hz),S21(REAL),S21(IMAG)\n2e9,0.5,0.75\n",
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_the_gain_at_the_carrier_is_read(tmp_path, name):
    assert read_gain(tmp_path / name, VALID_FILES[name]) == pytest.approx(EXPECTED_GAIN)


@settings(max_examples=30)
@given(st.permutations([1, 2, 3, 4, 5]), st.integers(0, 2))
def test_touchstone_rows_may_be_in_any_order(tmp_path_factory, frequencies_ghz, noise_row_count):
    rows = "".join(f"{frequency} 0 0 {frequency} 1 0 0 0 0\n" for frequency in frequencies_ghz)
    text = "# GHz S RI R 50\n" + rows + "3 0.7 0.6 69 0.38\n" * noise_row_count
    path = tmp_path_factory.getbasetemp() / "order.s2p"
    assert [read_gain(path, text, value * 1e9) for value in frequencies_ghz] == [
        value + 1j for value in frequencies_ghz
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Z RI R 75\n2 1 0 1 0 1 0 1 0\n", 2 / 3),  # A shunt impedance z has S21 = 2 z / (2 z + 1).
        ("# Y RI R 75\n2 2 0 -2 0 -2 0 2 0\n", 4 / 5),  # A series admittance y has S21 = 2 y / (2 y + 1).
        ("[Version] 2.0\n# R 75 Z RI\n[Network Data]\n2 75 0 75 0 75 0 75 0\n[End]", 2 / 3),
    ],
)
def test_only_version_1_normalizes_impedances_and_admittances(tmp_path, text, expected):
    assert read_gain(tmp_path / "network.s2p", text) == pytest.approx(expected)


@pytest.mark.parametrize(("name", "text", "last_line"), [("a.ts", VERSION_2, "[End]\n"), ("a.cti", CITI, "\n")])
def test_truncation_at_any_character_is_rejected(tmp_path, name, text, last_line):
    for length in range(len(text) - len(last_line)):
        with pytest.raises(InputError):
            read_gain(tmp_path / name, text[:length], 1e9)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.ts",
            VERSION_2.replace("Frequencies] 2", "Frequencies] 3"),
            r"Frequencies\] is 3, but the file has 2 frequency",
        ),
        ("a.s2p", VERSION_1 + "3 0.1 0 0.5 0.7", "not a complete Touchstone file"),
        ("a.s2p", "# RI\n2 0.1 0", "one parameter for 2 ports"),
        ("a.s2p", f"# GHz RI MHz\n{ROWS}", "both GHZ and MHZ"),
        ("a.s2p", f"# THz RI\n{ROWS}", "unknown option 'thz'"),
        ("a.s2p", "# MHz RI\n2,000 0.1 0 0.5 0.75 0 0 0 0\n", "'2,000'"),
        ("a.cti", CITI.replace("[2,1] RI", "[2,1] MAG"), "format MAG.*Touchstone"),
        ("a.cti", CITI.replace("VAR Freq", "VAR Power MAG 1\nVAR Freq"), "POWER.*Touchstone"),
        ("a.cti", CITI.replace("0.25,", "1,1\n0.25,"), "3 rows for 2 frequencies"),
        ("a.csv", "Frequency,S21_Magnitude,S21_Phase\n2e9,0.01,1.5\n", "may be linear, or in dB"),
        ("a.csv", "!PARAMETER:,S11,S21\nPNT,FREQ1.GHZ,LOGMAG1,PHASE1.DEG\n1,2,-3,4\n", "Anritsu.*Touchstone"),
        ("a.csv", "Frequency, Formatted Data, Formatted Data\n2e9,-3,0\n", "Formatted Data.*Touchstone"),
        ("a.mdf", f"BEGIN ACDATA\n# GHz S RI R 50\n% F n11x n11y\n{ROWS}END\n", "MDIF.*Touchstone"),
        ("a.csv", "Freq(Hz),S21(DB)\n2e9,-3\n", "magnitudes alone.*Touchstone"),
        ("a.dat", "2e9 -3 4\n", "no header.*Touchstone"),
    ],
    ids=lambda value: value[:20],
)
def test_the_error_for_an_unreadable_file_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_gain(tmp_path / name, text)


@pytest.mark.parametrize(
    ("variables", "trace"),
    [
        ({"measured": {"impedance": 50 + 1j, "random": {"S21": MATRIX, "note": "room 4"}}}, None),
        ({"measured": {"S11": 2 * MATRIX, "S21": MATRIX}}, "S21"),
        ({"a": {"H": 2 * MATRIX}, "b": {"H": MATRIX}}, "b.H"),
        ({"H": MATRIX, "calibration": {"H": 2 * MATRIX}}, None),
        ({"sweeps": np.array(["title", MATRIX], dtype=object)}, None),
        ({"runs": np.array([(2 * MATRIX,), (MATRIX,)], dtype=[("H", object)])}, "runs(2).H"),
    ],
)
def test_a_matrix_is_found_inside_matlab_structs_and_cells(tmp_path, variables, trace):
    scipy.io.savemat(tmp_path / "lab.mat", variables)
    np.testing.assert_array_equal(read_survey(tmp_path / "lab.mat", trace=trace).gains[:, 0, 0, 0], MATRIX)


def test_a_matrix_is_found_inside_a_struct_of_an_hdf5_matlab_file(tmp_path):
    with h5py.File(tmp_path / "lab.mat", "w", userblock_size=512) as file:
        file["measured/S21"] = MATRIX.T.copy().view([("real", float), ("imag", float)])
    with (tmp_path / "lab.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    actual = read_survey(tmp_path / "lab.mat", trace="measured.S21")
    np.testing.assert_array_equal(actual.gains[:, 0, 0, 0], MATRIX)


def test_a_matlab_string_beside_the_matrix_is_ignored(tmp_path):
    def encode_element(data_type, content):
        return struct.pack("<II", data_type, len(content)) + content + bytes(-len(content) % 8)

    scipy.io.savemat(tmp_path / "metadata.mat", {"m": np.uint32([0xDD000000, 2, 1, 1, 1, 1])})
    scipy.io.savemat(tmp_path / "lab.mat", {"H": MATRIX})
    opaque_flags = encode_element(6, struct.pack("<II", 17, 0))  # MATLAB stores a `string` in the opaque class, 17.
    names = b"".join(encode_element(1, name) for name in (b"note", b"MCOS", b"string"))
    with (tmp_path / "lab.mat").open("ab") as file:
        file.write(encode_element(14, opaque_flags + names + (tmp_path / "metadata.mat").read_bytes()[128:]))
    assert isinstance(scipy.io.loadmat(tmp_path / "lab.mat")["note"], scipy.io.matlab.MatlabOpaque)
    np.testing.assert_array_equal(read_survey(tmp_path / "lab.mat").gains[:, 0, 0, 0], MATRIX)
