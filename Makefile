# TORCH picks the torch to install, as in `TORCH=torch==2.13.0 make run`.
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
# .ci/run runs the slow tests too.
PYTEST_ARGS ?= -m "not slow" -n auto --maxprocesses=4 --dist=worksteal

BIN := $(VENV)/bin
MOEDOCTOR := $(BIN)/python -m moedoctor

.PHONY: run test lint wheel install
.NOTPARALLEL:

# check also reports what stops other projects' extensions. If something stops moecore, the next two steps say so.
run: install
	$(MOEDOCTOR) check || echo "Going on: the build and the self-test will show whether this stops moecore."
	$(MOEDOCTOR) build --fetch-toolkit=if-needed
	$(MOEDOCTOR) selftest

# The tests compile CUDA code, with a fetched toolkit where the machine has none.
# Unless told to sleep, torch's idle threads would spin, and take a core from another test.
# Without cached bytecode, each of the hundreds of processes that the tests start would compile what it imports.
test: install
	command -v nvcc >/dev/null || $(MOEDOCTOR) build --fetch-toolkit=if-needed
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest $(PYTEST_ARGS)

# A wheel with the kernels inside, for machines without a compiler.
wheel: install
	$(MOEDOCTOR) build --wheel dist --fetch-toolkit=if-needed
	for wheel in dist/moecore-*-manylinux*.whl; do $(BIN)/auditwheel show "$$wheel" || exit; done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The stamp holds what was installed, so pip runs again only when TORCH or pyproject.toml changes.
install: $(BIN)/pip
	@wanted="$(TORCH) $$(cksum < pyproject.toml)"; \
	if [ "$$wanted" != "$$(cat $(VENV)/.installed 2>/dev/null)" ]; then \
		rm -f $(VENV)/.installed && \
		$(BIN)/python -m pip install "$(TORCH)" --editable ".[dev]" && \
		echo "$$wanted" > $(VENV)/.installed; \
	fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 10) else "moecore needs Python 3.10 or later: name one, as in PYTHON=python3.12 make run")'
	$(PYTHON) -m venv $(VENV)
