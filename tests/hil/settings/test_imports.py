"""Only the modules that the settings name, and what those import, come from the user's directories."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from hil.settings.imports import allow_imports_from, import_object

AIRSUM = Path(sys.executable).with_name("airsum")
MARKER_SOURCE = "open(__file__ + '.imported', 'w').close()\nraise ImportError"


def test_named_code_imports_other_modules_and_packages_but_a_library_does_not(tmp_path, monkeypatch):
    for directory in ("library", "study/study_namespace"):
        (tmp_path / directory).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "library")
    (tmp_path / "library/installed_library.py").write_text("def load_extra():\n    import optional_extra")
    (tmp_path / "study/optional_extra.py").write_text(MARKER_SOURCE)
    (tmp_path / "study/study_constants.py").write_text("WIDTH = 3")
    (tmp_path / "study/study_namespace/sizes.py").write_text("from study_constants import WIDTH")
    (tmp_path / "study/study_entry.py").write_text(
        "import importlib\nfrom installed_library import load_extra\n"
        "def get_width(): return importlib.import_module('study_namespace.sizes').WIDTH"
    )
    with allow_imports_from(tmp_path / "study"):
        assert import_object("study_entry:get_width", tmp_path / "study")() == 3
        assert importlib.util.find_spec("optional_extra") is None
        with pytest.raises(ModuleNotFoundError):
            import_object("study_entry:load_extra", tmp_path / "study")()
    assert not list(tmp_path.rglob("*.imported"))


@pytest.mark.slow
def test_a_sweep_that_names_no_code_imports_no_file_beside_it(tmp_path):
    for name in ("cuda", "dill", "optree", "signal", "socket"):
        (tmp_path / f"{name}.py").write_text(MARKER_SOURCE)
    (tmp_path / "sweep.yaml").write_text(
        "{experiment: {rounds: 1, model: logistic, scheme: ideal}, bench: {backend: symbol, devices: 2}}"
    )
    subprocess.run([AIRSUM, "sweep", "sweep.yaml", "--out=out", "--workers=1"], cwd=tmp_path, check=True, timeout=300)
    assert not list(tmp_path.glob("*.imported"))
