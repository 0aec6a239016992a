name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-22.04
    timeout-minutes: 40
    steps:
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # Both go on PATH, and the last is the default.
          python-version: |
            3.8
            3.11
      - run: bash .ci/run
