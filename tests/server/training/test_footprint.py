"""A policy whose update cannot fit in memory is refused at its start, with the setting to lower."""

import resource

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rl_client import Error
from rl_server.training import footprint
from rl_server.training.algo.learner import Learner
from rl_server.training.interface import OutOfMemoryError
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, trains_further
from tests.support.learners import CPU, Loop, learner, settings
from tests.support.models import Doing
from tests.support.server import Server

SCREEN = Spaces(Box(0, 255, (50, 50, 4), np.uint8), Discrete(2))


@pytest.fixture
def room_for_30_mb(monkeypatch):
    monkeypatch.setattr(footprint, "host_room", lambda: 30_000_000)


@pytest.mark.usefixtures("room_for_30_mb")
class TestWithLittleRoom:
    def test_a_batch_is_refused_with_the_size_that_would_fit(self):
        reason = r"train\.batch_size = 2000 needs at least 40\.0 MB.*room for 30\.0 MB.*below 1500,"
        with pytest.raises(OutOfMemoryError, match=reason):
            Loop(SCREEN, "train.batch_size=2000")

    def test_a_minibatch_is_refused_if_its_activations_do_not_fit_beside_the_batch(self):
        with pytest.raises(OutOfMemoryError, match=r"train\.minibatch_size = 400 .*room for 20\.0 MB"):
            Loop(SCREEN, "train.batch_size=500", "train.minibatch_size=400")

    def test_a_minibatch_counts_as_no_larger_than_its_batch(self):
        fitting = learner("train.batch_size=50", "train.minibatch_size=100000", spaces=SCREEN)
        assert footprint.require_room(fitting, runs_minibatches=True) is None

    def test_the_client_is_told_and_other_policies_train_on(self, join):
        with Server("train.batch_size=1600", "train.epochs=1") as server, join(server) as client:
            with pytest.raises(Error, match=r"'screen' cannot start: train\.batch_size = 1600 needs"):
                join(server, SCREEN, policy="screen")
            trains_further(client)


def test_slices_of_one_tensor_are_counted_once():
    def sliced(_, features):
        return torch.cat([each.square() for each in features.repeat(1, 125).split(10, dim=1)], 1)[:, :8]

    found = footprint.activation_bytes(Learner(DISCRETE, settings(), lambda *_: Doing(sliced), CPU, seed=0))
    assert 4000 < found < 4500


def test_the_activations_of_dense_layers_are_counted_once():
    found = footprint.activation_bytes(learner("model.hidden=100,50", spaces=DISCRETE))
    # The actor and the critic each keep their two layers' outputs, and they share the four inputs.
    assert found == pytest.approx(4 * (4 + 2 * 150), abs=4 * 54)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 2**34}),
        ("0::/system.slice/rl", {"system.slice/memory.max": 2**34, "system.slice/rl/memory.max": "max"}),
        ("3:cpu,cpuacct:/docker/a\n2:memory:/docker/a", {"memory/memory.limit_in_bytes": 2**34}),
    ],
    ids=["container", "parent of a service", "container with cgroup v1"],
)
def test_a_control_groups_limit_bounds_the_room(tmp_path, monkeypatch, groups, limits):
    for name, content in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(footprint, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(footprint, "_CGROUP_ROOT", tmp_path)
    large = psutil.virtual_memory()._replace(total=2**40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: large)
    expected = 2**34 + psutil.swap_memory().total - psutil.Process().memory_info().rss
    assert footprint.host_room() == pytest.approx(expected, abs=50e6)


@pytest.mark.parametrize(("kind", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_a_limit_on_the_process_bounds_the_room(stack, kind, used):
    before = resource.getrlimit(kind)
    stack.callback(resource.setrlimit, kind, before)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + 500_000_000, before[1]))
    assert footprint.host_room() == pytest.approx(500e6, abs=100e6)
