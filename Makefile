# Each target sets up what it needs in .venv. That takes Python 3.10 or later and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
QUICK := -q -n 2 -m "not slow"
SOURCES := pyproject.toml setup.py constraints.txt $(shell find kernels -name "*.[ch]")

.PHONY: demo test test-slow test-oldest test-newest-python test-torchrl test-older-triton lint docs bench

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

# The next three get their Python from conda-forge, which has builds of torch without CUDA's gigabytes.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix "$(abspath $(@D)/..)" pip

OLDEST := build/oldest/bin

test-oldest: $(OLDEST)/python
	$(OLDEST)/pip install --quiet --constraint constraints-oldest.txt --editable ".[test]"
	$(OLDEST)/pytest $(QUICK)
	$(OLDEST)/pytest -q tests/project/test_docs.py -k single-file

# The last two lines check that a plain install would leave that torch and that Gymnasium alone.
$(OLDEST)/python:
	$(CONDA) python=3.10 pytorch-cpu=2.4 numpy=1.24
	$(OLDEST)/pip install --quiet gymnasium==0.29.1
	$(OLDEST)/pip install --dry-run . > build/oldest/plan
	! grep -E "^Would install.* (torch|gymnasium)-" build/oldest/plan

NEWEST := build/newest/bin

test-newest-python: $(NEWEST)/python
	$(NEWEST)/pip install --quiet --editable ".[test]" $(shell grep ^triton constraints.txt)
	$(NEWEST)/pytest $(QUICK)

$(NEWEST)/python:
	$(CONDA) python=3.14 pytorch-cpu

# TorchRL's prioritised samplers need its extension, which loads only beside the torch that it was
# built for. That is not the torch in .venv, so these two are pinned as a pair.
TORCHRL := build/torchrl/bin

test-torchrl: $(TORCHRL)/python
	$(TORCHRL)/pip install --quiet --editable . torchrl==0.15.0 hypothesis pytest pytest-xdist
	TORCHXB_REQUIRE_TORCHRL_EXTENSION=1 $(TORCHRL)/pytest $(QUICK) tests/torchrl_storage

$(TORCHRL)/python:
	$(CONDA) python=3.13 pytorch-cpu=2.14.1

# The Triton that torch 2.10 and 2.11 bring, which lays tensors out otherwise than the pinned one.
test-older-triton: .venv/with-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/older-triton triton==3.6.0
	PYTHONPATH=build/older-triton $(BIN)/python -c "import triton; assert triton.__version__ == '3.6.0'"
	PYTHONPATH=build/older-triton $(BIN)/pytest -q tests/devices/test_triton.py -k compiles

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/with-docs
	mkdir -p build/pages
	ln -sf $(addprefix ../../,$(wildcard *.md) LICENSE docs examples) build/pages
	$(BIN)/mkdocs build

bench: .venv/with-bench
	$(BIN)/pip install --quiet --no-deps $(filter-out pygame==%,$(PUSHT))
	$(BIN)/python benchmarks/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
