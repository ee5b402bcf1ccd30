PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# DATA and VIEW reach the recipes through the environment, unexpanded, so any path stays one argument.
VIEW ?= all
export TMASK_DATA := $(value DATA)
export TMASK_VIEW := $(value VIEW)
unexport DATA VIEW
IMPORT = if [ -n "$$TMASK_DATA" ]; then $(BIN)/tmask-cache import auto -- "$$TMASK_DATA"; fi

.PHONY: install demo extract paper test test-gpu test-slurm lint bench

install: $(INSTALLED)
	@echo "Installed. To get tmask-cache on your path, run:  . $(BIN)/activate"

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/tmask-cache demo $(ARGS)

extract: $(INSTALLED)
	@$(IMPORT)
	@$(BIN)/tmask-cache extract --view "$$TMASK_VIEW" $(ARGS)

paper: $(INSTALLED)
	@$(IMPORT)
	@$(BIN)/tmask-cache paper $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-gpu: $(INSTALLED)
	TMASK_REQUIRE_GPU=1 $(BIN)/pytest -q -m gpu $(ARGS)

test-slurm: $(INSTALLED)
	tests/parallel/slurm/one_node.sh $(BIN)/pytest -q tests/parallel/slurm $(ARGS)

bench: $(INSTALLED)
	$(BIN)/tmask-cache bench $(ARGS)
