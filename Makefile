# Every target sets up what it needs in .venv. Pass server flags like: make serve ARGS="--host 0.0.0.0"
# torch's build is chosen to fit the machine. For another, delete .venv and run: make serve TORCH_INDEX=URL
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# On every core, where pip would use one. Like pip, it passes over files written for another Python.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true

.PHONY: install demo serve test test-long test-windows test-oldest test-compose lint lint-workflows windows-folder fuzz bench

install: .venv/server-ready

demo: .venv/server-ready
	@$(BIN)/rl-server demo $(ARGS)

serve: .venv/server-ready
	@$(BIN)/rl-server serve $(ARGS)

# Many tests wait for a slow link, so three workers keep two cores busy.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-long: .venv/dev-ready
	$(BIN)/pytest --numprocesses 2 -m long $(ARGS)

# The client's tests, on Windows's Python under Wine and on the oldest Python. See docs/windows.md.
test-windows test-oldest: .venv/dev-ready
	$(BIN)/python -m tests.platforms $(@:test-%=%) $(ARGS)

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 client
	$(BIN)/lint-imports --no-cache

lint-workflows: .platforms/actionlint
	$</bin/actionlint

# Needs no Docker engine.
test-compose: .venv/dev-ready .platforms/docker-compose
	PATH="$(abspath .platforms/docker-compose/bin):$$PATH" $(BIN)/pytest tests/deployment/compose.py

.platforms/dotnet-sdk: VERSION = =8
.platforms/%:
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge $*$(VERSION)

# The client as a folder that needs no Python, in dist. It needs micromamba. See docs/engines.md.
windows-folder: .venv/dev-ready
	$(BIN)/python scripts/build_windows_folder.py

# Ten minutes. An input that fails is left in .fuzz.
fuzz: .venv/dev-ready
	$(PIP) atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

# Some hours in all. Tables and plots go to benchmarks/results. One alone: make bench BENCHMARKS=peers
BENCHMARKS ?= peers client bridge agents uploads fleet chaos load soak stream stream_fidelity learning \
	played_steps wasted_steps screens screen_learning image_models self_play lessons dashboard_picture
bench: .venv/bench-ready
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(ARGS); done

.venv/server-ready: pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes."
	@$(PYTHON) scripts/create_venv.py
	$(PIP) --editable ".[server]"
	@$(COMPILE)
	@touch $@

.venv/dev-ready: .venv/server-ready
	$(PIP) --editable ".[server,dev]"
	@$(COMPILE)
	@touch $@

.venv/bench-ready: .venv/server-ready
	$(PIP) --editable ".[server,bench]"
	@$(COMPILE)
	@touch $@
