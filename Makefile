# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# With work stealing, no worker idles while another still has a queue of slow tests.
PARALLEL := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-models test-clients test-tensorflow test-install test-versions lint bench clean

demo: $(VENV)/.has-emery
	$(BIN)/emery demo

# Many tests start Python. With PYTHONDONTWRITEBYTECODE set, each would compile Emery's source again.
test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q src tests benchmarks
	$(BIN)/pytest -q $(PARALLEL)

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -q $(PARALLEL) -m slow

test-models: $(VENV)/.has-test
	$(BIN)/pytest -q -m real_models

test-clients: $(VENV)/.has-test
	$(BIN)/pytest -q -m real_models tests/models/test_clients.py

test-tensorflow: $(VENV)/.has-test $(VENV)/.has-test-tensorflow
	$(BIN)/pytest -q $(PARALLEL) -o addopts= tests/formats/tensorflow $(ARGS)

test-install: $(VENV)/.has-test
	$(BIN)/pytest -q -m install

test-versions: $(VENV)/.has-test
	$(BIN)/pytest -q -m versions tests/manual/test_versions.py

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test $(VENV)/.has-openvino
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-emery: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# --no-deps leaves out a telemetry package, OpenVINO's only dependency besides NumPy.
$(VENV)/.has-openvino: | $(BIN)/python
	$(INSTALL) --no-deps 'openvino==2026.5.*'
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
