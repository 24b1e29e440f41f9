# Each target sets up what it needs in .venv. That takes Python 3.11 or later and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
QUICK := -q -n 2 -m "not slow"
SOURCES := pyproject.toml setup.py constraints.txt $(shell find kernels -name "*.[ch]")

.PHONY: demo test test-slow test-oldest test-newest-python test-older-triton lint bench

demo: .venv/with-atari
	$(BIN)/python examples/dqn_atari.py

test: .venv/with-dev
	$(BIN)/pytest $(QUICK)

# Sanitizers, NEON under emulation, device compilers, Ray and the examples. .ci/run lists the tools.
# PushT comes without its requirements, since its opencv-python would overwrite the headless one.
PUSHT := gym-pusht==0.1.8 pygame==2.6.1 pymunk==6.11.1 shapely==2.2.0

test-slow: .venv/with-dev
	$(BIN)/pip install --quiet --no-deps $(PUSHT)
	$(BIN)/pytest -q -m slow

# The oldest NumPy, SB3 and codec libraries that pyproject.toml allows, in front of those in .venv.
# The last line has what SB3 2.7.1 and the tests import, in releases that suit that NumPy.
OLDEST := numpy==1.24.0 stable-baselines3==2.7.1 sb3-contrib==2.7.1 \
	zstandard==0.22.0 lz4==4.3.0 zlib-ng==0.4.0 \
	matplotlib==3.10.8 contourpy==1.2.1 pandas==2.1.4 pyarrow==17.0.0 pytz tzdata
WITH_OLDEST = PYTHONPATH="$(CURDIR)/build/oldest$${PYTHONPATH:+:$$PYTHONPATH}"

test-oldest: .venv/with-dev
	rm -rf build/oldest
	$(BIN)/pip install --quiet --no-deps --target build/oldest $(OLDEST)
	$(WITH_OLDEST) $(BIN)/python -c "import numpy; assert numpy.__version__ == '1.24.0'"
	$(WITH_OLDEST) $(BIN)/pytest $(QUICK)

# The newest Python that torch runs on. conda-forge has a build of torch without CUDA's gigabytes.
NEWEST := build/python-3.14

test-newest-python: $(NEWEST)/bin/python
	$(NEWEST)/bin/pip install --quiet --editable ".[test]" $(shell grep ^triton constraints.txt)
	$(NEWEST)/bin/pytest $(QUICK)

$(NEWEST)/bin/python:
	micromamba create --quiet --yes --prefix "$(abspath $(NEWEST))" --channel conda-forge \
		python=3.14 pip pytorch-cpu

# The Triton that torch 2.10 and 2.11 bring, which lays tensors out otherwise than the pinned one.
test-older-triton: .venv/with-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/older-triton triton==3.6.0
	PYTHONPATH=build/older-triton $(BIN)/python -c "import triton; assert triton.__version__ == '3.6.0'"
	PYTHONPATH=build/older-triton $(BIN)/pytest -q tests/devices/test_triton.py -k compiles

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/pip install --quiet --no-deps $(filter-out pygame==%,$(PUSHT))
	$(BIN)/python benchmarks/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
