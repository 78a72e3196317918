# Each target sets up its environment. Options: make run STUDY=paper-literal REPS=500 ARGS="--workers 1"
PYTHON ?= python3
STUDY ?= paper
PROFILE ?= cluster/slurm.toml

BIN := .venv/bin
READY := .venv/.ready
LOWEST := .venv-lowest
TWO_PROCESSES := --numprocesses 2 --dist loadfile
RUN = $(BIN)/nrsim run $(STUDY) $(if $(REPS),--reps $(REPS)) $(ARGS)

.PHONY: run slurm test test-slow test-lowest validate lint reference bench constraints

run: $(READY)
	@$(RUN)

slurm: $(READY)
	@$(RUN) --cluster $(PROFILE)

test: $(READY)
	$(BIN)/pytest $(TWO_PROCESSES)

test-slow: $(READY)
	$(BIN)/pytest -m slow

# Each direct dependency at its lower bound, and what those need at its newest.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints.txt \
	  'uv>=0.14,<1' hypothesis jsonschema openpyxl pytest pytest-xdist selenium
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
	  --only-binary :all: --requirement pyproject.toml
	$(LOWEST)/bin/python -m pip install --quiet --no-deps --editable .
	$(LOWEST)/bin/pytest $(TWO_PROCESSES)

validate: $(READY)
	$(BIN)/pytest -m validate -rsP

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check nrsim tests benchmarks scripts
	$(BIN)/mypy

reference: $(READY)
	$(BIN)/python -m scripts.generate_reference

bench: $(READY)
	@$(BIN)/python -m benchmarks $(ONLY)

# Pin the newest versions that pyproject.toml allows, less xgboost's large GPU runtime.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	{ echo '# The versions that `make` installs. `make constraints` writes this file.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | grep -v '^nvidia'; } > constraints.txt

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "nrsim needs Python 3.15 or later; try make PYTHON=python3.15")'
	@echo "Setting up .venv, which takes a minute the first time" >&2
	@$(PYTHON) -m venv --clear .venv
	@$(BIN)/python -m pip install --quiet --no-deps --requirement constraints.txt --editable .
	@touch $@
