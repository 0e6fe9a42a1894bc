"""The result objects of runs and sweeps: tables, figures and the model. Notebooks render them as HTML."""

import tempfile
import weakref
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hil.errors import InputError
from hil.learning.settings import DATA_SETS, LOSSES, MODELS
from hil.results import runs
from hil.results.sweep import layout

if TYPE_CHECKING:
    import pandas as pd
    import xarray
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from hil.reports.page import Page
    from hil.reports.sweep.table_formats import Table


class _ReportSource(ABC):
    """Derives the figures and the notebook representation from a subclass's report page."""

    @abstractmethod
    def _build_page(self) -> Page: ...

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The report's figures by name, as matplotlib objects to modify or save."""
        from hil.reports.paper_figures import index_figures_by_name

        return index_figures_by_name(self._build_page().figures)

    def _repr_html_(self) -> str:
        return self._build_page().render_html(brief=True)


class Result(_ReportSource):
    """One training run, as `run` and `load` return it."""

    def __init__(self, run: runs.Run, model: nn.Module | None = None) -> None:
        self._run, self._model = run, model

    @property
    def folder(self) -> Path | None:
        """The run directory, or None for a run without `out`."""
        return self._run.run_directory

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`: `final_accuracy`, the costs, the resolved settings and more."""
        return self._run.summary

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each round. A per-sender value is a list in its cell."""
        import pandas as pd

        columns = self._run.table.columns.items()
        return pd.DataFrame(
            {
                name: column.to_cells() if column.is_list or column.is_integer else column.values
                for name, column in columns
            }
        )

    @cached_property
    def dataset(self) -> xarray.Dataset:
        """The same values with their dimensions and units, in the shape of one run of a sweep."""
        return self._run.load()

    @property
    def model(self) -> nn.Module:
        """The trained module, in evaluation mode. It is on `training.device` after `run`, and on the CPU after `load`.

        For a stored run with a custom model or data set, pass `model` to `load`, or this raises `InputError`.
        """
        if self._model is None:
            self._model = self._load_weights(self._create_built_in_model())
        return self._model.eval()

    @property
    def state_dict(self) -> dict[str, Tensor]:
        """The trained weights. Reading a stored run's weights executes no code."""
        if self._model is not None:
            return self._model.state_dict()
        from hil.results.checkpoint import load_tensors

        assert self.folder
        return dict(load_tensors(self.folder / runs.MODEL_FILE))

    def report(self, path: Path | str) -> None:
        """Write the report to `path` as one HTML file."""
        self._build_page().write(Path(path))

    def __repr__(self) -> str:
        fields = (f"{key}={self.summary.get(key)!r}" for key in ("scheme", "level", "rounds", "final_accuracy"))
        return f"Result({', '.join(fields)})"

    def _build_page(self) -> Page:
        from hil.reports.run.report import build_run_page

        return build_run_page([self._run])

    def _load_weights(self, model: nn.Module) -> nn.Module:
        if isinstance(model, type):
            raise InputError(f"model must be a module instance, not a class; pass model={model.__name__}()")
        try:
            model.load_state_dict(self.state_dict)
        except RuntimeError as error:
            raise InputError(
                f"the weights in {self.folder} do not match the model ({' '.join(str(error).split()):.200}); "
                "call airsum.load(folder, model=...) with a module of the trained architecture"
            ) from None
        return model

    def _create_built_in_model(self) -> nn.Module:
        """Return the run's model, untrained. It must be built in, since stored results must not trigger imports."""
        experiment = self.summary["experiment"]
        if experiment["model"] not in MODELS or experiment["data"]["name"] not in DATA_SETS:
            raise InputError(f"{self.folder} used a custom model or data; call airsum.load(folder, model=YourModel())")
        from hil.learning.federation import Federation
        from hil.learning.settings import DataSettings, TrainingSettings

        data = DataSettings(name=experiment["data"]["name"], root=experiment["data"]["root"])
        loss = experiment["training"].get("loss")  # It determines the output count.
        training = TrainingSettings(loss=loss) if loss in LOSSES else TrainingSettings()
        return Federation(experiment["model"], data, training, 1, 0, Path()).model


class SweepResult(_ReportSource):
    """The runs of a sweep, as `sweep` and `load` return them.

    Attributes:
        folder: The output directory. For a sweep without `out`, it is deleted with this object.
    """

    def __init__(self, folder: Path, scratch: tempfile.TemporaryDirectory[str] | None = None) -> None:
        self.folder = folder.absolute()
        if scratch:
            weakref.finalize(self, scratch.cleanup)

    @cached_property
    def dataset(self) -> xarray.Dataset:
        """Every value of every round, with one dimension for each key of the grid, then `seed` and `round`."""
        import xarray

        from hil.results.sweep.reader import provide_dataset_path

        with provide_dataset_path(self.folder) as path:
            return xarray.load_dataset(path, engine="h5netcdf")

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each round of each run, with the values that are not lists."""
        expected_dims = {*self.dataset["status"].dims, "round"}
        names = [name for name, values in self.dataset.data_vars.items() if set(values.dims) == expected_dims]
        if not names:
            raise InputError(f"{self.folder} has no finished run")
        return self.dataset[names].to_dataframe().dropna(subset="channel_uses").reset_index()

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The report's comparisons by name. Export one with `latex()` or `csv()`."""
        from hil.reports.sweep.report import build_sweep_page

        return {table.file_stem: table for table in build_sweep_page([self.folder])[1]}

    @property
    def failures(self) -> list[str]:
        """Each run that failed or diverged, with its reason."""
        from hil.results.sweep.reader import open_sweep

        with open_sweep(self.folder) as stored_sweep:
            errors = (*stored_sweep.iterate_failures(), *stored_sweep.iterate_divergences())
        return [f"{layout.describe_labels(point.labels | {'seed': seed})}: {reason}" for point, seed, reason in errors]

    def report(self, path: Path | str) -> None:
        """Write the report to `path` as one HTML file, with its figures and tables in sibling directories."""
        from hil.reports.sweep import write_sweep_report

        write_sweep_report([self.folder], Path(path))

    def __repr__(self) -> str:
        return f"SweepResult({dict(self.dataset['status'].sizes)})"

    def _build_page(self) -> Page:
        from hil.reports.sweep.report import build_sweep_page

        return build_sweep_page([self.folder])[0]


def load(folder: Path | str, model: nn.Module | None = None) -> Result | SweepResult:
    """Read a stored run or sweep, finished or not. No module that the results refer to is imported.

    Args:
        folder: The output directory, which was passed as `out`.
        model: A module into which the run's trained weights are loaded. It becomes the result's `model`.

    Returns:
        A `Result` for a run directory, and a `SweepResult` for a sweep directory.

    Raises:
        InputError: `folder` contains neither, or `model` does not match the stored weights.
    """
    folder = Path(folder)
    if layout.is_sweep_directory(folder):
        if model is not None:
            raise InputError(f"model cannot be loaded: {folder} contains a sweep, which stores no weights")
        return SweepResult(folder)
    stored_run = runs.read_run(folder.absolute())
    return Result(stored_run, None if model is None else Result(stored_run)._load_weights(model))
