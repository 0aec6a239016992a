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

  macos:
    runs-on: macos-14
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # With the system's own bash, which is 3.2.
      - run: >-
          /bin/bash run test tests/core/features tests/core/labelling tests/core/fit/test_answers.py
          tests/core/fit/test_defects.py tests/core/commands/test_predict.py
