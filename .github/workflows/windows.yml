name: Client on Windows

on: [push, pull_request]

permissions:
  contents: read

jobs:
  client:
    runs-on: windows-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . comtypes hypothesis pytest pytest-timeout
      # There is no server here, so the tests that need one are skipped. `make test-windows` runs them.
      - run: python -m pytest tests/client tests/shared
