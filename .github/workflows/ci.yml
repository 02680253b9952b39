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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # PyTorch's default build would bring several GB of CUDA libraries. .ci/run keeps this one.
      - name: Install PyTorch's CPU build
        run: |
          python -m venv --upgrade-deps .venv
          pipx run uv pip install --torch-backend cpu --constraints constraints.txt torch
      - run: .ci/run
