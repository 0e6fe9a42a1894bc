"""The examples of docs/mirror-experiment.md."""

import csv
from pathlib import Path


def test_the_rehearsal_shows_the_rescue_and_exports_its_figures_and_tables(run_manual_page):
    run_manual_page("docs/mirror-experiment.md")
    with Path("rehearsal/tables/paired-differences.csv").open(encoding="utf-8") as file:
        _, *mirror_rows = csv.DictReader(file)
    assert [float(row["Paired NMSE difference (dB)"]) < -10 for row in mirror_rows] == [True, True]
    assert len(list(Path("rehearsal/figures").glob("*-against-fade-depth.pdf"))) == 4
    assert Path("rehearsal/tables/paired-differences.tex").is_file()
