import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test reads the developer's RL_* variables or writes to their cache."""
    for name in [name for name in os.environ if name.startswith("RL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Each full collection would otherwise look through the million objects that torch and Ray import."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
