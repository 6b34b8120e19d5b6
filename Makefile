# Each target first creates the environment that it needs, in .venv. ARGS goes to pytest or to anyattn bench.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := "$(BIN)/python" -m pip install --constraint constraints.txt
TRITON := triton==3.6.0; sys_platform == 'linux' and platform_machine in 'x86_64 aarch64'

.PHONY: demo test lint bench environment

demo: $(VENV)/.demo
	"$(BIN)/python" examples/train_packed.py

test: environment
	"$(BIN)/python" -m pytest -n 2 $(ARGS)

lint: environment
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy

bench: $(VENV)/.demo
	"$(BIN)/python" -m anyattn bench $(ARGS)

environment: $(VENV)/.dev

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.demo: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(PIP) --editable ".[examples]"
	touch "$@"

$(VENV)/.dev: $(VENV)/.demo
	$(PIP) --editable ".[dev]"
	"$(BIN)/python" -m pip show --quiet triton 2>/dev/null || $(PIP) "$(TRITON)"
	touch "$@"

# The other versions that CI tests, which .ci/oldest.txt and .ci/newest.txt name.
.venv-%/.installed: .ci/%.txt pyproject.toml
	$(PYTHON) -m venv "$(@D)"
	"$(@D)/bin/python" -m pip install --quiet --no-compile --requirement $< --editable . pytest pytest-xdist accelerate
	touch "$@"
