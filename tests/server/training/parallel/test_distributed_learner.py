"""Two real learner processes on a private Ray. They are on GPUs if this machine has two."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rl_server.training.interface import ImitationBatch, StoppingError
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.parallel import distributed_learner
from rl_server.training.parallel.worker import to_arrays
from tests.support import models, puzzles
from tests.support.games import DISCRETE, PRIVILEGED, fragment
from tests.support.learners import Loop, settings
from tests.support.waiting import bounded_by_steps, eventually

QUICK = "train.lr=0.003", "train.value_lr=0.003", "train.epochs=4", "train.minibatch_size=64"
BATCH = [fragment(40, seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def group():
    with distributed_learner.start_learners(
        settings("learners=2"), has_gpu=torch.cuda.device_count() > 1
    ) as group:
        yield group


def state_of(loop):
    return to_arrays(loop.trainer.learner.snapshot())


def assert_the_ranks_are_identical(group, loop):
    policy = loop.trainer.learner.id
    first, second = group.call_workers(lambda rank: to_arrays(rank.learners[policy].snapshot()))
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(first, state_of(loop))


def test_the_private_ray_has_no_dashboard_and_listens_on_loopback_only(group):
    processes = psutil.Process().children(recursive=True)
    assert {each.pid for each in group.workers} < {each.pid for each in processes}
    assert [each for each in processes if any(a.endswith("dashboard.py") for a in each.cmdline()[:3])] == []
    sockets = [socket for each in processes for socket in each.net_connections("tcp")]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


def test_the_learners_have_the_servers_own_priority(group):
    priorities = group.call_workers(lambda _: os.getpriority(os.PRIO_PROCESS, 0))
    assert priorities == 2 * [os.getpriority(os.PRIO_PROCESS, 0)]


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@bounded_by_steps
def test_it_learns_and_the_ranks_stay_identical(group, algo):
    game = puzzles.guessing(1, 1)
    loop = Loop(game.spaces, algo, *QUICK, "train.max_kl=0.02", distributed=group)
    loop.learn(game, 10)
    assert loop.score(game) > 0.9
    assert_the_ranks_are_identical(group, loop)


def test_ranks_stay_identical_with_a_shared_trunk_and_a_field_for_the_critic(group):
    loop = Loop(PRIVILEGED, "model.critic_only=secret", factory=models.pointer_and_critic, distributed=group)
    loop.train([fragment(40, PRIVILEGED, seed) for seed in range(3)])
    assert_the_ranks_are_identical(group, loop)


def test_they_learn_from_stored_play_and_the_ranks_stay_identical(group):
    game = puzzles.guessing()
    loop = Loop(game.spaces, "train.lr=0.01", "replay.critic_lr=0.01", distributed=group)
    for _ in range(512):
        game(loop.episode(), loop.rng)
    loop.replay(played := loop.take(), 15 * [played])
    assert loop.score(game) > 0.9
    assert_the_ranks_are_identical(group, loop)


def test_each_rank_trains_on_its_half(group):
    """One step over the whole batch: the mean of the halves' gradients is the whole's."""
    one_step = "train.epochs=1", "train.minibatch_size=1000", "train.grad_clip=1e9"
    alone, shared = Loop(DISCRETE, *one_step), Loop(DISCRETE, *one_step, distributed=group)
    alone.train(BATCH), shared.train(BATCH)
    for name, gradient in state_of(alone).items():
        if name.endswith("exp_avg"):
            np.testing.assert_allclose(state_of(shared)[name], gradient, atol=1e-6)
    losses = group.call_workers(lambda rank: rank.progress().result.metrics["policy_loss"])
    assert losses[0] != losses[1]


def test_single_steps_memories_demonstrations_and_nans_leave_the_ranks_in_step(group):
    loop = Loop(
        DISCRETE, "model.memory=lstm", "model.memory_size=4", distributed=group, factory=models.partly_unused
    )
    size = loop.policy.memory_size
    loop.train([fragment(1, memory_size=size)])
    loop.train(
        [fragment(steps, seed=steps, memory_size=size) for steps in (70, 3, 9)], ImitationBatch(BATCH, 0, 0.5)
    )
    assert_the_ranks_are_identical(group, loop)
    members = group.workers
    with pytest.raises(DivergedError):
        loop.train([fragment(9, memory_size=size, rewards=np.full(9, np.nan, np.float32))])
    loop.train([fragment(9, memory_size=size)])
    assert group.workers == members


def go_wrong(rank, policy, fault):
    """In the second rank, while the first waits for its gradients."""
    faults = {"dies": lambda **_: os._exit(1), "hangs": lambda **_: time.sleep(600)}
    if rank._learner_index:
        rank.learners[policy].rllib.compute_loss_for_module = faults[fault]


@pytest.mark.parametrize(
    ("fault", "logged"), [("dies", "a learner failed"), ("hangs", "stood still"), ("freezes", "not answered")]
)
def test_a_lost_learner_is_replaced_and_no_update_is_lost(group, monkeypatch, caplog, fault, logged):
    loop, twin = Loop(DISCRETE, distributed=group), Loop(DISCRETE, distributed=group)
    loop.train(BATCH), twin.train(BATCH), twin.train(BATCH)
    victim, policy = group.workers[1].pid, loop.trainer.learner.id
    if fault == "freezes":
        os.kill(victim, signal.SIGSTOP)
    else:
        group.call_workers(lambda rank: go_wrong(rank, policy, fault))
    if fault != "dies":
        # The time limit is short only until the fault is found, since new ranks take seconds to load.
        monkeypatch.setattr(distributed_learner, "_HUNG_AFTER_S", 3)
        monkeypatch.setattr(group, "kill_workers", lambda: (monkeypatch.undo(), group.kill_workers()))
    loop.train(BATCH)
    assert logged in caplog.text
    np.testing.assert_equal(state_of(loop), state_of(twin))
    eventually(lambda: not Path(f"/proc/{victim}/exe").exists())


def test_a_stop_does_not_wait_for_the_update(group):
    loop = Loop(DISCRETE, "train.epochs=1000", "train.minibatch_size=2", distributed=group)
    threading.Timer(0.5, loop.trainer.interrupt).start()
    with pytest.raises(StoppingError):
        loop.train(BATCH)
