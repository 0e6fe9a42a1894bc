"""Executes the tutorial's notebook, and stores its outputs in it for the site."""

import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parent / "tutorials" / "first-study.ipynb"


def execute_notebook(working_directory):
    """Return the notebook with new outputs. Its cells write their files to `working_directory`."""
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    kernel = AsyncKernelManager(kernel_name="python3", ip="127.0.0.1")
    resources = {"metadata": {"path": working_directory}}
    return NotebookClient(notebook, kernel, resources=resources, record_timing=False).execute(cleanup_kc=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        nbformat.write(execute_notebook(temp_directory), NOTEBOOK_PATH)
