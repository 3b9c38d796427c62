# The tests that are too slow to run for every change. docs/testing.md lists them.
name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 6" # Every Saturday.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    strategy:
      fail-fast: false
      matrix:
        # A job may run for six hours at most, so each target has its own.
        target: [test-slow-host, test-slow-metal, test-mutations]
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install qemu-user, for the tests on arm64
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends qemu-user
      - run: make ${{ matrix.target }}
