PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Two tests run at once, so a thread that waits must leave its core to the other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test drills test-all lint bench gpu-check rehearsal

demo: .venv/.installed
	$(BIN)/shoal train gpt --config examples/demo.toml
	$(BIN)/shoal generate runs/demo --prompt "The \"while\" statement" --max-tokens 120

test: .venv/.installed-dev
	$(PYTEST)

drills: .venv/.installed-dev
	$(PYTEST) -m drill --dist load

test-all: .venv/.installed-dev
	$(PYTEST) -m ""

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py

# What can be shown of the GPU's path without a GPU, beyond the tests.
rehearsal: .venv/.installed-dev
	$(BIN)/python benchmarks/ahead_of_time.py
	$(PYTEST) -m slow -k "preset_fits or triton_kernels"
	$(BIN)/python benchmarks/gpu_check.py --rehearse

# The peers get an environment of their own. docs/benchmarks.md explains the variables.
bench: .venv/bench/.installed
	PATH="$(CURDIR)/.venv/bench/bin:$$PATH" python benchmarks/everything.py \
	$(if $(DATA),--data $(DATA)) $(if $(OTHER),--other $(OTHER)) \
	$(if $(CHATS),--chats $(CHATS)) $(if $(PHRASES),--phrases $(PHRASES)) \
	$(if $(AGAINST),--against $(AGAINST)) $(if $(ONLY),--only $(ONLY))

.venv/bench/.installed: pyproject.toml constraints.txt benchmarks/requirements.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/python -m pip install --quiet -c constraints.txt -e . -r benchmarks/requirements.txt
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and \
	'Shoal needs Python 3.11 or later; name one, as in: make PYTHON=python3.12 demo')"
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	@touch $@ .venv/.installed
