# Builds the sdist and the wheels, and keeps them as the run's artifacts. It publishes nothing.
# cibuildwheel's settings, and the test that each wheel must pass, are in pyproject.toml.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*.tar.gz
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/logitpack-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz

  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      # Building from the sdist shows that it holds all that a build needs.
      - uses: actions/download-artifact@v8
        with:
          name: sdist
          path: dist
      - run: pipx run cibuildwheel==4.4.0 --archs ${{ matrix.arch }} dist/*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.arch }}
          path: wheelhouse/*.whl
