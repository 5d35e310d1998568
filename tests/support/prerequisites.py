"""Skips the tests whose outside prerequisite is missing, and says how to get it.

Continuous integration sets REQUIRE_PREREQUISITES=1, so that there a missing one fails its tests.
"""

import os
import sys

import pytest

needs_windows = pytest.mark.skipif(
    sys.platform != "win32",
    reason="needs Windows: `make test-windows` runs it under Wine; see docs/windows.md for what to install",
)


def require(present, what, how):
    if not present:
        give_up = pytest.fail if os.environ.get("REQUIRE_PREREQUISITES") else pytest.skip
        give_up(f"needs {what}: {how}")
