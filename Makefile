# Each target sets up what it needs in .venv. That takes Python 3.11 or later and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py constraints.txt $(shell find kernels -name "*.[ch]")

.PHONY: demo test test-slow test-oldest-sb3 lint bench

demo: .venv/with-atari
	$(BIN)/python examples/dqn_atari.py

test: .venv/with-dev
	$(BIN)/pytest -q -n 2 -m "not slow"

# Sanitizers, NEON under emulation, device compilers, Ray and the examples. .ci/run lists the tools.
test-slow: .venv/with-dev
	$(BIN)/pytest -q -m slow

# 2.7.1 imports pandas.
OLDEST := stable-baselines3==2.7.1 sb3-contrib==2.7.1 pandas

test-oldest-sb3: export PYTHONPATH := build/oldest-sb3
test-oldest-sb3: .venv/with-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/oldest-sb3 $(OLDEST)
	$(BIN)/python -c "import stable_baselines3 as sb3; assert sb3.__version__ == '2.7.1'"
	$(BIN)/pytest -q -n 2 -m "not slow" tests/sb3 tests/kernels/test_draws_and_gae.py

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python benchmarks/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
