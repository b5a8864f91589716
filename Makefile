PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Two tests run at once, so a thread that waits must leave its core to the other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test integration test-all test-lowest test-torches lint docs bench gpu-check gpu-dry-run

demo: .venv/.installed
	$(BIN)/shoal train gpt --config examples/demo.toml
	$(BIN)/shoal generate runs/demo --prompt "The \"while\" statement" --max-tokens 120

test: .venv/.installed-dev
	$(PYTEST)

integration: .venv/.installed-dev
	$(PYTEST) -m "integration and not slow" --dist load

test-all: .venv/.installed-dev
	$(PYTEST) -m ""

# With the lowest release of each dependency that pyproject.toml allows, and the tests that reach
# them all. torch is the usual one, since another is gigabytes; TORCH=2.11 takes its floor too.
TORCH ?= $(shell sed -n 's/^torch==//p' constraints.txt)
LOWEST := .venv/lowest-$(TORCH)
LOWEST_TESTS := formats checkpoint report cli/test_mistakes.py sparse/test_server.py \
	data/test_hub.py data/test_text.py ops/test_kernels.py \
	$(patsubst %,recipes/test_%.py,lm lm_families adapters bases exports ernie_data ctr_deltas)

test-lowest: $(LOWEST)/.installed
	NUMBA_CACHE_DIR=$(CURDIR)/$(LOWEST)/numba $(LOWEST)/bin/python -m pytest \
	$(addprefix tests/,$(LOWEST_TESTS)) -k "not many_families"

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -Eo '[a-z0-9_-]+>=[0-9.]+' \
	| sed 's/>=/==/; s/^torch==.*/torch==$(TORCH)/' > $(LOWEST)/floors.txt
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check -r $(LOWEST)/floors.txt \
	-e . hypothesis pandas peft psutil pytest pytest-timeout scikit-learn
	@touch $@

# The engine's tests, on the oldest and the newest torch that pyproject.toml admits. Each
# environment takes about 6 GB.
TORCHES ?= 2.11.0 2.14.1
ENGINE_TESTS := parallel distributed optim checkpoint test_compat.py recipes/test_gpt_layouts.py

test-torches: $(TORCHES:%=.venv/torch-%/.installed)
	for torch in $(TORCHES); do \
	NUMBA_CACHE_DIR=$(CURDIR)/.venv/torch-$$torch/numba .venv/torch-$$torch/bin/python -m pytest \
	$(addprefix tests/,$(ENGINE_TESTS)) || exit; done

.venv/torch-%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -c $(@D)/constraints.txt \
	torch==$* -e ".[transformers]" hypothesis psutil pytest pytest-timeout
	@touch $@

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site, and fails on a broken link or anchor.
docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

gpu-check: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py

# What can be shown of the GPU's path without a GPU, beyond the tests.
gpu-dry-run: .venv/.installed-dev
	$(BIN)/python benchmarks/ahead_of_time.py
	$(PYTEST) -m slow -k "preset_fits or triton_kernels"
	$(BIN)/python benchmarks/gpu_check.py --dry-run

# The peers get an environment of their own. docs/benchmarks.md explains the variables.
bench: .venv/bench/.installed
	PATH="$(CURDIR)/.venv/bench/bin:$$PATH" python benchmarks/everything.py \
	$(if $(DATA),--data $(DATA)) $(if $(OTHER),--other $(OTHER)) \
	$(if $(CHATS),--chats $(CHATS)) $(if $(PHRASES),--phrases $(PHRASES)) \
	$(if $(TABLES),--tables $(TABLES)) $(if $(DIALOGUES),--dialogues $(DIALOGUES)) \
	$(if $(AFRESH),--afresh) $(if $(ONLY),--only $(ONLY))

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
