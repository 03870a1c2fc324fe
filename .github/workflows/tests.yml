name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
        packages: ['".[dev]"']
        tests: [tests]
        include: # Paddle 3.3.1 has no wheels for these, so they run the tests that do not compare with it
          - os: ubuntu-24.04-arm
          - os: windows-11-arm
          - os: macos-15-intel
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      PACKAGES: '".[testing,hub]" filelock onnxruntime psutil pytest pytest-xdist'
      TESTS: >-
        tests/backend tests/dense tests/lang tests/passes tests/runtime --ignore=tests/runtime/test_growth.py
        tests/quantized/test_codes.py tests/quantized/test_integer_layers.py tests/quantized/test_narrow_weights.py
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --editable ${{ matrix.packages || env.PACKAGES }}
      - run: python examples/upscale.py out/upscaled.png
      - run: python -m pytest --numprocesses auto --dist worksteal ${{ matrix.tests || env.TESTS }}
