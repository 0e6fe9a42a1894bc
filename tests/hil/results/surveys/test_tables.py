"""Tables of gains and NumPy arrays, as labs save them."""

import io
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.results.surveys import read_survey

REFERENCE_CSV = """placement,state,real,imag
1,0,0.5,-1.25
1,1,-2.5,0.001
1,2,3,4
10,0,1.5,0
10,1,-0.125,7.5
10,2,6,-8
"""
GAINS = [[0.5 - 1.25j, -2.5 + 0.001j, 3 + 4j], [1.5, -0.125 + 7.5j, 6 - 8j]]
HEADER, *ROWS = REFERENCE_CSV.splitlines(keepends=True)


@pytest.fixture
def survey_reader(tmp_path):
    def read_content(content, name="lab.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_survey(tmp_path / name)

    return read_content


def format_with_savetxt(delimiter):
    text = io.StringIO()
    np.savetxt(
        text, np.loadtxt(ROWS, delimiter=","), delimiter=delimiter, header=HEADER.strip().replace(",", delimiter)
    )
    return text.getvalue()


def create_csv_with_states(*names):
    return HEADER + "".join(
        f"{placement},{name},{index},{placement}\n" for placement in (1, 2) for index, name in enumerate(names)
    )


CSV_VARIANTS = {
    "clean": REFERENCE_CSV,
    "Excel on Windows": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n") + ",,,\r\n",
    "old Mac": REFERENCE_CSV.replace("\n", "\r"),
    "German Excel": "sep=;\n" + REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', REFERENCE_CSV),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "padded": REFERENCE_CSV.replace(",", " , "),
    "numpy.savetxt": format_with_savetxt(","),
    "numpy.savetxt with spaces": format_with_savetxt(" "),
    "a title in Latin-1": "! Messung bei 23 °C, Raum 4\n\n".encode("latin-1") + REFERENCE_CSV.encode(),
    "names in Latin-1": REFERENCE_CSV.replace("\n1,", "\nTür ä,").replace("\n10,", "\nTür ö,").encode("latin-1"),
    "units": "Placement,State,Re (V),Im [V]\n-,-,V,V\n" + "".join(ROWS),
    "an index and a remark": "".join(
        f"{index or ''},{line.strip()},x{index}\n" for index, line in enumerate([HEADER, *ROWS])
    ),
    "columns in another order": "".join(",".join(line.strip().split(",")[::-1]) + "\n" for line in [HEADER, *ROWS]),
    "rows in another order": HEADER + "".join(ROWS[::-1]),
    "two files joined": HEADER + "".join(ROWS[:3]) + "\n# moved\n" + HEADER + "".join(ROWS[3:]) + "END\n",
    "named placements": REFERENCE_CSV.replace("\n1,", "\npos 2,").replace("\n10,", "\nPos 10,"),
    "other columns that look like gains": REFERENCE_CSV.replace("\n", ",3,4\n").replace(
        "3,4", "power (dB),angle (deg)", 1
    ),
    "I and Q": REFERENCE_CSV.replace("real,imag", "I,Q"),
    "a remark over two lines": REFERENCE_CSV.replace("imag", "imag,remark").replace("0.001", '0.001,"door\nopen"'),
    "comments with commas and quotes": REFERENCE_CSV.replace(
        "\n10,0", '\n# a 5" step, to the left, then, up, a bit\n10,0'
    ),
    "a title about the columns": "real and imag parts by state\n" + REFERENCE_CSV,
    "a title with a complex number": "Gains over a load of 50+2i ohms\n" + REFERENCE_CSV,
    "typographic minus": REFERENCE_CSV.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", CSV_VARIANTS)
def test_every_csv_variant_gives_the_reference_gains(survey_reader, form):
    survey = survey_reader(CSV_VARIANTS[form])
    assert survey.gains.tolist() == [[[[row]]] for row in GAINS]
    assert (survey.states.tolist(), survey.mirror_count, survey.control) == ([0, 1, 2], None, None)


@pytest.mark.parametrize(
    ("names", "states"),
    [
        (["0x0", "0x0A", "0xff"], [0, 10, 255]),
        (["00", "01", "10", "11"], [0, 1, 2, 3]),
        (["0b1", "0b100"], [1, 4]),
        (["1", "10"], [1, 10]),
        (["007", "010"], [7, 10]),
    ],
)
def test_masks_are_parsed_in_any_base(survey_reader, names, states):
    assert survey_reader(create_csv_with_states(*names)).states.tolist() == states


@pytest.mark.parametrize(
    ("names", "title", "mirror_count"),
    [
        (range(1, 12), "state", None),
        (range(1, 9), "state", None),
        (range(11), "state", None),
        (range(0, 90, 10), "state", None),
        (range(8), "state", 3),
        ([0, 5, 9], "state", 4),
        (range(1, 12), "mask", 4),
        (["0x1", "0x2", "0x3"], "state", 2),
    ],
)
def test_states_with_a_constant_step_are_patterns_unless_declared_as_masks(survey_reader, names, title, mirror_count):
    assert survey_reader(create_csv_with_states(*names).replace("state", title)).mirror_count == mirror_count


@pytest.mark.parametrize("size", [7, 20, 33])
@pytest.mark.parametrize("form", ["clean", "two files joined", "German Excel", "a remark over two lines"])
def test_blocks_of_any_size_give_the_same_gains_and_line_numbers(survey_reader, monkeypatch, form, size):
    monkeypatch.setattr("hil.results.surveys.table.BLOCK_CHARACTERS", len(HEADER) + size)
    assert survey_reader(CSV_VARIANTS[form]).gains.tolist() == [[[[row]]] for row in GAINS]
    with pytest.raises(InputError, match="line 9: imag 'x'"):
        survey_reader(REFERENCE_CSV.replace("\n10,0", "\n\n# moved\n10,0").replace("-8", "x"))


def test_named_states_are_numbered_and_not_read_as_masks(survey_reader):
    survey = survey_reader(create_csv_with_states("S10", "S2"))
    assert (survey.gains[0].ravel().real.tolist(), survey.mirror_count) == ([1, 0], None)
    assert "0 is S2, 1 is S10" in survey.notes[0]


def test_repeats_devices_and_carriers_get_their_own_axes(survey_reader):
    cells = np.ndindex(2, 3, 4, 2, 5)
    lines = [
        f"{state},{repeat},tx{device},{900 + carrier}e6,{placement},{index},0\n"
        for index, (placement, carrier, device, repeat, state) in enumerate(cells)
    ]
    survey = survey_reader("state,repeat,device,Frequency (Hz),placement,real,imag\n" + "".join(lines[::-1]))
    assert np.array_equal(survey.gains, np.arange(240).reshape(2, 3, 4, 2, 5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no header"),
        ("".join(ROWS), "found no header"),
        (HEADER, "no gains under the header"),
        (REFERENCE_CSV.encode("utf-16"), "save it as CSV in UTF-8"),
        (b"PK\x03\x04 a workbook", "save the gains as CSV"),
        (REFERENCE_CSV.replace("real,imag", "magnitude,phase"), "the phase may be in degrees or radians"),
        (REFERENCE_CSV.replace("imag", "imag,Q"), "more than one column could be the imag"),
        (REFERENCE_CSV.replace("7.5", "#DIV/0!"), "line 6: imag '#DIV/0!' is not a finite number"),
        (REFERENCE_CSV.replace("7.5", "nan"), "line 6: imag 'nan' is not a finite number"),
        (REFERENCE_CSV.replace("7.5", ""), "line 6: imag is empty"),
        (REFERENCE_CSV.replace("\n1,2", "\n,2"), "line 4: placement is empty"),
        (REFERENCE_CSV.replace("7.5", "7,5"), "line 6 has more cells than the header's 4; numbers with decimal commas"),
        (
            REFERENCE_CSV.replace("7.5", '"1,500"'),
            "line 6: imag '1,500' has a comma that may mark decimals or thousands",
        ),
        (REFERENCE_CSV[:-5], "line 7: real is empty"),
        (REFERENCE_CSV + ROWS[1], "lines 3 and 8 both give placement 1, state 1"),
        (REFERENCE_CSV.replace(ROWS[4], ""), "no line gives placement 10, state 1"),
        (REFERENCE_CSV.replace(ROWS[5], ""), "no line gives placement 10, state 2"),
        (create_csv_with_states("0", "1", "10", "11"), "state '10' may be binary or decimal"),
        (create_csv_with_states(*range(2049)), "2,049 states are more than the limit"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_the_error_for_an_invalid_or_ambiguous_table_names_the_cause(survey_reader, content, message):
    with pytest.raises(InputError, match=f"lab.csv.*{re.escape(message)}"):
        survey_reader(content)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.integers(0, len(REFERENCE_CSV)), st.integers(0, 6), st.text('019,;.-e"\n x#²\0', max_size=4))
def test_a_damaged_table_gives_finite_gains_or_a_one_line_error(survey_reader, index, deleted_count, inserted_text):
    try:
        outcome = survey_reader(REFERENCE_CSV[:index] + inserted_text + REFERENCE_CSV[index + deleted_count :])
    except InputError as error:
        outcome = str(error)
    assert "\n" not in outcome if isinstance(outcome, str) else np.isfinite(outcome.gains).all()


def encode_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["c8", "c16", ">c16"])
def test_a_complex_array_is_read_in_any_precision_and_byte_order(survey_reader, dtype):
    survey = survey_reader(encode_npy(np.asfortranarray(GAINS, dtype)), "lab.npy")
    assert survey.gains[:, 0, 0, 0] == pytest.approx(np.array(GAINS))
    assert survey.mirror_count is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.ones((4, 2))), "expected complex gains, not float64"),
        (encode_npy(np.ones(4, complex)), r"shape \(placements, states\), not \(4,\)"),
        (encode_npy(np.array([[1, 1j], [1, np.nan]])), "state 1 at placement 1 is not a finite number"),
        (encode_npy(np.array([[print]])), "not a complete .npy file of numbers"),
        (encode_npy(np.array(GAINS))[:-8], "not a complete .npy file"),
    ],
    ids=["real", "flat", "nan", "pickled", "truncated"],
)
def test_the_error_for_an_invalid_array_names_the_file_and_the_cause(survey_reader, content, message):
    with pytest.raises(InputError, match=f"lab.npy.*{message}"):
        survey_reader(content, "lab.npy")
