name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for actionlint and the other Pythons
      - run: .ci/run

  others:
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: windows-2025
            devices: ""
          - os: macos-15 # has MPS, so the Metal kernel must run
            devices: mps
    runs-on: ${{ matrix.os }}
    env:
      TORCHXB_REQUIRE_DEVICES: ${{ matrix.devices }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt --editable ".[dev]"
      - run: pytest -q -m "not slow"
      - run: torchxb check

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
