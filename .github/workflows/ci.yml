name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        steps: ["", builds gluon]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the GPU builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: .ci/run ${{ matrix.steps }}
        env:
          # PyPI's torch for Linux is a CUDA build, beside which torch-npu does not load.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
