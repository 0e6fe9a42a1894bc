"""The files of network analyzers and MATLAB, read singly and by a pattern."""

import pickle
import re
import shutil

import h5py
import numpy as np
import pytest
import scipy.io

from hil.errors import InputError
from hil.results.surveys import read_survey
from tests.rayleigh import draw_rayleigh
from tests.survey_formats import SWEEP_FORMATTERS, write_sweeps

FREQUENCIES_HZ = np.linspace(3.4e9, 3.6e9, 21)
SWEEP_GAINS = draw_rayleigh(np.random.default_rng(0), 11, 3, 21) * 1e-3
GAINS = SWEEP_GAINS[..., 10]
SELECTION = {"carriers_hz": [3.5e9], "trace": "S21"}


def approximate_gains(survey):
    return pytest.approx(survey.gains[:, 0, 0, 0], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEP_FORMATTERS)
def test_each_analyzers_files_give_the_gains_in_numeric_order(tmp_path, name):
    assert (
        approximate_gains(read_survey(write_sweeps(tmp_path, name, FREQUENCIES_HZ, SWEEP_GAINS), **SELECTION)) == GAINS
    )


@pytest.fixture
def survey_pattern(tmp_path):
    return write_sweeps(tmp_path / "room [1]", "keysight_db.csv", FREQUENCIES_HZ, SWEEP_GAINS[:4])


def get_file_path(pattern, placement, state):
    return pattern.parents[1] / f"rx_{placement}" / f"{state}.csv"


def test_the_nearest_frequencies_are_selected_and_noted(survey_pattern):
    survey = read_survey(survey_pattern, carriers_hz=[3.598e9, 3.501e9], trace="s21")
    assert survey.gains[:, :, 0, 0] == pytest.approx(SWEEP_GAINS[:4, :, [10, 20]].transpose(0, 2, 1), rel=1e-6)
    assert survey.carriers_hz == (3.5e9, 3.6e9)
    assert "the frequencies 3.5e9, 3.6e9 Hz" in survey.notes[0]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"trace": None}, "0.csv: the file has the traces S11, S21; choose one with --trace"),
        ({"trace": "S43"}, "no trace S43, only S11, S21"),
        ({"carriers_hz": None}, "21 frequencies: 3.4e9, 3.41e9, ..., 3.6e9 Hz; choose one with --carrier"),
        ({"carriers_hz": [3.5]}, "no frequency at or near 3.5 Hz, but 21 frequencies"),
        ({"carriers_hz": [3.61e9]}, "no frequency at or near 3.61e9 Hz"),
        ({"carriers_hz": [np.nan]}, "no frequency at or near"),
    ],
)
def test_a_missing_or_invalid_selection_lists_the_available_values(survey_pattern, selection, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_survey(survey_pattern, **SELECTION | selection)


def clear_directory(directory):
    shutil.rmtree(directory)
    directory.mkdir()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"no file gives placement 2, state 1; expected \S*.*rx_2/1.csv"),
        (lambda path: clear_directory(path.parent), "placement 2 has no files"),
        (lambda path: shutil.copy(path, path.with_name("01.csv")), "both give placement 2, state"),
        (lambda path: shutil.copy(path, path.with_name("1 - Copy.csv")), "only .*1 - Copy.csv gives state 1 - Copy"),
        (lambda path: path.write_text(""), "rx_2/1.csv: found no header"),
        (lambda path: path.write_text(path.read_text()[:400]), "rx_2/1.csv: "),
        (lambda path: path.write_text(path.read_text().replace("3500000000", "3501000000")), "need the same sweep"),
        (lambda path: path.write_text(path.read_text().replace("000,", " kHz,")), "'3400000 kHz' is not a plain"),
        (lambda path: path.write_text(path.read_text().replace("S21(DEG)", "x")), "rx_2/1.csv: .*no trace S21"),
    ],
    ids=[
        "missing",
        "empty directory",
        "duplicate",
        "extra file",
        "empty",
        "truncated",
        "other sweep",
        "units",
        "no phase",
    ],
)
def test_the_error_names_the_invalid_file(survey_pattern, damage, message):
    damage(get_file_path(survey_pattern, 2, 1))
    with pytest.raises(InputError, match=message):
        read_survey(survey_pattern, **SELECTION)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rx_{placement}/{state}.s2p", "no file matches"),
        ("rx_{placement}/{sate}.csv", "a pattern's fields are {placement}, {state}"),
        ("rx_*/*.csv", "a pattern's fields are"),
        ("rx_0/{state}.csv", "does not specify which placement"),
        ("rx_0/0.csv", "does not specify which placement and state"),
    ],
)
def test_an_invalid_pattern_is_explained(survey_pattern, name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_survey(survey_pattern.parents[1] / name, **SELECTION)


def test_a_pattern_labels_devices_repeats_and_masks_and_ignores_hidden_files(tmp_path):
    for index, (placement, device, repeat, state) in enumerate(np.ndindex(2, 2, 2, 3)):
        name = f"{index:02}h p{placement} tx{device} m{state + 1} r{repeat}.s1p"
        (tmp_path / name).write_text(f"# MHz S RI R 50\n915 {index} 1\n")
        (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7")
    survey = read_survey(tmp_path / "* p{placement} tx{device} m{mask} r{repeat}.s1p")
    assert np.array_equal(survey.gains, np.arange(24).reshape(2, 1, 2, 2, 3) + 1j)
    assert (survey.states.tolist(), survey.mirror_count) == ([1, 2, 3], 2)


def test_a_file_for_each_placement_holds_its_states(tmp_path):
    for placement, row in enumerate(GAINS):
        scipy.io.savemat(tmp_path / f"{placement}.mat", {"h": row})
        lines = [f"{state},{gain.real},{gain.imag}\n" for state, gain in enumerate(row)]
        (tmp_path / f"{placement}.csv").write_text("state,real,imag\n" + "".join(lines))
    for suffix in ("mat", "csv"):
        assert approximate_gains(read_survey(tmp_path / f"{{placement}}.{suffix}")) == GAINS


def test_each_channel_of_a_keysight_file_has_its_own_traces(tmp_path):
    for placement, state in np.ndindex(2, 2):
        (tmp_path / f"{placement}_{state}.csv").write_text(
            "BEGIN CH1_DATA\nFreq(Hz),S11(REAL),S11(IMAG)\n1e9,9,9\nEND\n\n"
            f"BEGIN CH2_DATA\nFreq(GHz),S43(IMAG),S43(REAL)\n2,{state},{placement}\nEND\n"
        )
    pattern = tmp_path / "{placement}_{state}.csv"
    assert read_survey(pattern, trace="S43", carriers_hz=[2e9]).gains.ravel().tolist() == [0, 1j, 1, 1 + 1j]
    with pytest.raises(InputError, match="the traces S11, S43"):
        read_survey(pattern)


def format_table(titles, format_cells):
    rows = "".join(f"{placement},{state},{format_cells(gain)}\n" for (placement, state), gain in np.ndenumerate(GAINS))
    return f"placement,state,{titles}\n{rows}"


def format_matrix(separator, cell_format="{0.real:.9e}{0.imag:+.9e}i"):
    return "".join(separator.join(map(cell_format.format, row)) + "\n" for row in GAINS)


TEXTS = {
    "dB and degrees": format_table(
        "S21(DB),S21(DEG)", lambda gain: f"{20 * np.log10(abs(gain))},{np.angle(gain, deg=True)}"
    ),
    "magnitude and radians": format_table("magnitude,phase_rad", lambda gain: f"{abs(gain)},{np.angle(gain)}"),
    "Keysight's layout": "!CSV A.01.01\n\nBEGIN CH1_DATA\n"
    + format_table("S21(REAL),S21(IMAG)", lambda gain: f"{gain.real},{gain.imag}")
    + "END\n\n",
    "Rohde & Schwarz's layout": "# Version 1.00\n#\n"
    + format_table("re:Trc1_S21,im:Trc1_S21,", lambda gain: f"{gain.real},{gain.imag},").replace(",", ";"),
    "a complex column": format_table("gain", "{0.real}{0.imag:+}i".format),
    "writematrix": format_matrix(","),
    "with a title": "Gains, room 4\nH_1,H_2,H_3\n" + format_matrix(",") + "% done\n",
    "as displayed": format_matrix("   ").replace("e-", "E_").replace("+", " + ").replace("E_", "e-"),
    "capitals": format_matrix(",").upper(),
    "decimal commas": format_matrix(";").replace(".", ","),
    "numpy.savetxt": format_matrix(" ", " ({0.real:.9e}{0.imag:+.9e}j)"),
    "with row numbers": ",0,1,2\n"
    + "".join(f"{index},{line}\n" for index, line in enumerate(format_matrix(",").split())),
}


@pytest.mark.parametrize("form", TEXTS)
def test_every_text_format_gives_the_same_gains(tmp_path, form):
    (tmp_path / "lab.csv").write_text(TEXTS[form])
    assert approximate_gains(read_survey(tmp_path / "lab.csv")) == GAINS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1+2i,3+4i\n5+6i\n", "line 2 has 1 gains, but the first row has 2"),
        ("1+2i,3+4i\n#DIV/0!,7+8i\n", "line 2 has a cell that is not a number"),
        ("placement,state,S21(DB)\n0,0,-30\n", "magnitudes alone cannot show independence"),
        ("placement,state,gain\n0,0,0.5\n", "magnitudes alone cannot show independence"),
        ("placement,state,mag,deg\n0,0,-30,5\n", "line 2: mag '-30' is negative; if the column is in dB"),
        ("placement,state,dB,deg\n0,0,9.9e37,5\n", "line 2: dB '9.9e+37' is not a finite number"),
    ],
)
def test_text_without_valid_complex_gains_is_rejected(tmp_path, content, message):
    (tmp_path / "lab.csv").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read_survey(tmp_path / "lab.csv")


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
def test_matlabs_complex_variable_is_found_among_the_others(tmp_path, options):
    scipy.io.savemat(tmp_path / "lab.mat", {"f": FREQUENCIES_HZ, "H": GAINS, "note": "room 4"}, **options)
    assert approximate_gains(read_survey(tmp_path / "lab.mat")) == GAINS


def test_matlabs_hdf5_files_have_their_axes_reversed(tmp_path):
    with h5py.File(tmp_path / "lab.mat", "w", userblock_size=512) as file:
        file["H"] = GAINS.T.copy().view([("real", float), ("imag", float)])
    with (tmp_path / "lab.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert approximate_gains(read_survey(tmp_path / "lab.mat")) == GAINS


def test_a_matlab_file_must_be_intact_and_identify_one_complex_variable(tmp_path):
    path = tmp_path / "lab.mat"
    scipy.io.savemat(path, {"H": GAINS, "H_empty": GAINS * 2})
    assert approximate_gains(read_survey(path, trace="H")) == GAINS
    with pytest.raises(InputError, match="the traces H, H_empty"):
        read_survey(path)
    for length in (0, 60, 150, 400):
        (tmp_path / "truncated.mat").write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match="not a complete MATLAB file"):
            read_survey(tmp_path / "truncated.mat")
    scipy.io.savemat(path, {"H": abs(GAINS)})
    with pytest.raises(InputError, match="none of its variables is a complex array"):
        read_survey(path)


class TouchOnUnpickle:
    """Creates the file at `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("suffix", ["s2p", "ts", "ntwk", "mat", "npy", "csv"])
def test_a_pickle_is_never_loaded(tmp_path, suffix):
    (tmp_path / f"0_0.{suffix}").write_bytes(pickle.dumps(TouchOnUnpickle(tmp_path / "loaded")))
    with pytest.raises(InputError):
        read_survey(tmp_path / f"{{placement}}_{{state}}.{suffix}", trace=None)
    assert not (tmp_path / "loaded").exists()
