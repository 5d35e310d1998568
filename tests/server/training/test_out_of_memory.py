"""An allocation that fails in an update is reported with the settings to change, and the update is undone."""

import weakref

import numpy as np
import pytest
import torch

from rl_server.training.interface import OutOfMemoryError
from tests.support.games import DISCRETE, fragment
from tests.support.learners import Loop

MORE_THAN_THERE_IS = 1 << 60


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def loop():
    loop = Loop(DISCRETE)
    loop.train([fragment(32)])
    return loop


def fail_after_the_gradient_steps(loop, patch, fail):
    patch.setattr(loop.trainer.learner, "sync_target_network", fail)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(MORE_THAN_THERE_IS),
        lambda: np.empty(MORE_THAN_THERE_IS, np.uint8),
        lambda: torch.empty(MORE_THAN_THERE_IS, dtype=torch.uint8),
        raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
    ],
    ids=["python", "numpy", "torch", "cuda", "cublas"],
)
def test_a_failed_allocation_names_the_settings_and_changes_nothing(loop, monkeypatch, allocate):
    before = loop.trainer.state()
    fail_after_the_gradient_steps(loop, monkeypatch, allocate)
    with pytest.raises(OutOfMemoryError, match=r"out of memory.*train\.batch_size or train\.minibatch_size"):
        loop.train([fragment(32)])
    np.testing.assert_equal(loop.trainer.state(), before)


def test_another_error_is_not_blamed_on_memory(loop, monkeypatch):
    fail_after_the_gradient_steps(loop, monkeypatch, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        loop.train([fragment(32)])


def test_the_failed_updates_tensors_are_freed_before_it_is_undone(loop, monkeypatch):
    learner, held, alive = loop.trainer.learner, [], []

    def fail():
        activations = torch.ones(8)
        held.append(weakref.ref(activations))
        raise MemoryError

    def restore(snapshot, restore=learner.restore):
        alive.extend([held[0](), *(each.grad for each in learner.module.parameters())])
        restore(snapshot)

    fail_after_the_gradient_steps(loop, monkeypatch, fail)
    monkeypatch.setattr(learner, "restore", restore)
    with pytest.raises(OutOfMemoryError):
        loop.train([fragment(32)])
    assert set(alive) == {None}


@pytest.mark.parametrize("then", ["checkpoint", "update"])
def test_an_undo_that_runs_out_of_memory_too_is_done_before_anything_else(loop, monkeypatch, then):
    twin = Loop(DISCRETE)
    twin.train([fragment(32)])
    with monkeypatch.context() as patch:
        fail_after_the_gradient_steps(loop, patch, raising(MemoryError()))
        patch.setattr(loop.trainer.learner, "restore", raising(MemoryError()))
        with pytest.raises(OutOfMemoryError):
            loop.train([fragment(32)])
    if then == "update":
        loop.train([fragment(32)]), twin.train([fragment(32)])
    np.testing.assert_equal(loop.trainer.state(), twin.trainer.state())
