# Builds and tries the source archive and the wheels. It publishes nothing: take them from the run's artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz

  wheels:
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ github.workspace }}/build/micromamba
          init-shell: none
      - run: pipx run cibuildwheel==4.4.0 --output-dir dist
      - if: runner.os == 'Linux'
        run: |
          python3 -m venv build/tools
          build/tools/bin/pip install -r packaging/requirements.txt
          build/tools/bin/python packaging/check_wheels.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.machine }}
          path: dist/*.whl
