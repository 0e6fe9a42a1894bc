"""Results must not depend on optional packages, which the test environment has but a default install lacks."""

import re
import tomllib
from pathlib import Path

from hil.results.files import get_library_versions


def test_results_record_only_the_versions_of_required_libraries():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert {"numpy", "torch"} <= get_library_versions().keys() - {"airsum", "python"} <= required
