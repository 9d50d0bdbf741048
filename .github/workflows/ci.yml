name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  PYTEST_ADDOPTS: --numprocesses=auto --dist=worksteal

jobs:
  # Every check on Python 3.14, and the tests on 3.15. Ubuntu has the browsers only as snaps.
  debian:
    runs-on: ubuntu-latest
    container:
      image: python:3.14-trixie
      options: --init --shm-size=2g
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - run: pip install uv && UV_PYTHON_BIN_DIR=/usr/local/bin uv python install 3.15
      - run: .ci/run

  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}${{ matrix.minimums && ', minimum versions' || '' }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
        python: ["3.14", "3.15"]
        minimums: [false]
        include:
          - { os: ubuntu-latest, python: "3.14", minimums: true }
          - { os: ubuntu-24.04-arm, python: "3.14", minimums: false }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Pin each dependency to its stated minimum
        if: matrix.minimums
        run: |
          python .ci/minimums.py | tee "$RUNNER_TEMP/minimums.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/minimums.txt" >> "$GITHUB_ENV"
      - run: pip install -e '.[test,jax]'
      # PyTorch's wheel for Linux brings gigabytes of CUDA, and the debian job covers it.
      - if: runner.os != 'Linux'
        run: pip install -e '.[torch]'
      - run: pytest
      - name: The contract without compiled code
        run: pytest tests/test_contract.py
        env:
          EIGENAXIS_NATIVE: "0"

  # MKL's thread limit holds for one thread, where OpenBLAS's holds for the process. This job has
  # no llvmlite either, like any platform for which there is no wheel.
  mkl:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: mkl
          create-args: python=3.14 pip numpy scipy libblas=*=*mkl
      - run: pip install -e '.[test]' && pip uninstall --yes llvmlite
      - run: pytest tests/runtime/test_threads.py tests/test_contract.py

  # llvmlite and onnxruntime have no wheels for Intel Macs, so this job installs no extras.
  intel-mac:
    runs-on: macos-15-intel
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install -e . hypothesis mpmath pytest pytest-xdist
      - run: pytest tests/runtime/test_threads.py tests/test_contract.py tests/solvers/test_streaming.py
