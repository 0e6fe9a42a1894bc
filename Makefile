PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Flower pins older typer, rich, starlette and uvicorn, so it is installed in a separate directory.
FLOWER_DIRECTORY := .venv/flower
FLOWER_ENV := PYTHONPATH=$(CURDIR)/$(FLOWER_DIRECTORY)
FLOWER_ENV_TESTS := tests/package/test_flower.py tests/package/test_flower_fleet.py \
	tests/hil/cli/test_outputs.py::test_run_reports_missing_devices_in_the_first_round \
	tests/hil/live/test_page.py::test_server_rejects_post_requests_and_foreign_host_headers
# Python caches the bytecode of imported modules. pip would spend a minute compiling all the others.
PIP := $(BIN)/pip install --quiet --no-compile
PARALLEL_PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE
# glibc returns large freed arrays to the kernel by default, so each new one causes page faults.
pytest pytest-flower test-quick: export GLIBC_TUNABLES := \
	glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456

.PHONY: install system-packages demo docs notebook test test-quick lint quick-lint mypy pytest pytest-flower

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

# Caches the bytecode that collection imports, which every worker would otherwise compile. The workers report errors.
.venv/compiled: .venv/installed
	-$(BIN)/pytest --collect-only > /dev/null
	touch $@

$(FLOWER_DIRECTORY): .venv/installed
	rm -rf $@
	$(PIP) --no-warn-conflicts --target $@ 'flwr>=1.47'

system-packages:
	bash .ci/system-packages

demo: install
	$(BIN)/airsum run --open

docs: install
	$(BIN)/python docs/list_keys.py > docs/keys.md
	$(BIN)/mkdocs build

notebook: install
	$(BIN)/python docs/run_notebook.py

lint: quick-lint mypy

quick-lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

mypy: $(FLOWER_DIRECTORY)
	$(FLOWER_ENV) $(BIN)/mypy

# Many tests wait for other processes, so three workers saturate two cores. tests/conftest.py orders the modules.
pytest: .venv/compiled system-packages
	$(PARALLEL_PYTEST) --numprocesses 3

pytest-flower: $(FLOWER_DIRECTORY) system-packages
	$(FLOWER_ENV) $(BIN)/pytest --quiet $(FLOWER_ENV_TESTS)

test:
	$(MAKE) --no-print-directory --jobs lint pytest pytest-flower

test-quick: quick-lint
	$(PARALLEL_PYTEST) --numprocesses 2 -m 'not slow'
