"""What RLlib gets wrong, or silently leaves undone, when it is driven directly.

Where a test shows RLlib's own behaviour, its failure after an upgrade means that a workaround can go.
"""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rl_server.training.algo import rollout_batch
from rl_server.training.model.actor_critic import DivergedError, Steps
from rl_server.training.model.bodies import ModelError
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, NESTED, fragment
from tests.support.learners import CPU, learner, update

both = pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
DYING = [3.940399, 2.9701, 1.99, 1.0]


def value_targets(algo, monkeypatch, *assignments, terminated):
    """What the critic is fitted to, in reward units, for 4 steps with V = 100, r = 1 and gamma = 0.99."""
    trained = learner(algo, "train.epochs=1", "train.gamma=0.99", "train.gae_lambda=1", *assignments)
    critic, rllib = trained.module.critic, trained.rllib
    with torch.no_grad():
        critic.returns.add(torch.tensor([20.0, 60.0]))
        for network, output in ((critic, (100 - 40) / 20), (trained.module.actor.network, 0)):
            network.last.weight.zero_()
            network.last.bias.fill_(output)
    trained.set_actor_weights(trained.module.actor.weights())

    seen = {}
    loss = rllib.compute_loss_for_module

    def spy_on_loss(**arguments):
        targets, mask = arguments["batch"]["value_targets"], arguments["batch"].get("loss_mask")
        seen["targets"] = targets if mask is None else targets[mask]
        return loss(**arguments)

    monkeypatch.setattr(rllib, "compute_loss_for_module", spy_on_loss)
    # A second, different episode gives the advantages a spread. Its one target sorts last.
    other = fragment(1, rewards=np.float32([-20]), terminated=True)
    update(trained, [fragment(4, rewards=np.ones(4, np.float32), terminated=terminated), other])
    return sorted(critic.in_reward_units(seen["targets"]).tolist(), reverse=True)[:4]


@both
@pytest.mark.parametrize(("terminated", "expected"), [(False, [100] * 4), (True, DYING)])
def test_a_cut_or_a_time_limit_is_bootstrapped_and_a_real_end_is_not(algo, terminated, expected, monkeypatch):
    assert value_targets(algo, monkeypatch, terminated=terminated) == pytest.approx(expected, abs=1e-3)


@both
def test_lambda_mixes_rewards_and_values_alike_in_both(algo, monkeypatch):
    expected = [1.0]
    for _ in range(3):
        expected.insert(0, 1 + 0.99 * (0.5 * 100 + 0.5 * expected[0]))
    targets = value_targets(algo, monkeypatch, "train.gae_lambda=0.5", terminated=True)
    assert targets == pytest.approx(expected, abs=1e-3)


def test_appos_trace_goes_on_where_a_long_fragment_is_cut_into_rows(monkeypatch):
    targets = value_targets("algo=appo", monkeypatch, "train.vtrace_steps=3", terminated=True)
    assert targets == pytest.approx(DYING, abs=1e-3)


@both
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_update_needs_no_cluster_or_thread_and_its_weights_are_there_on_return(algo):
    threads = set(threading.enumerate())
    trained = learner(algo)
    before = trained.module.actor.network.last.weight.clone()
    update(trained, [fragment(30)])
    assert not torch.equal(trained.module.actor.network.last.weight, before)
    assert set(threading.enumerate()) <= threads
    assert not sys.modules["ray"].is_initialized()


@both
def test_an_exception_in_the_loss_reaches_the_caller(algo, monkeypatch):
    trained = learner(algo)
    monkeypatch.setattr(trained.rllib, "compute_loss_for_module", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        update(trained, [fragment(30)])


def test_appos_target_network_follows_after_every_update():
    trained = learner("algo=appo")
    for steps in (8, 16, 24):
        before = trained.module.target.last.weight.clone()
        update(trained, [fragment(8)], steps)
        assert not torch.equal(trained.module.target.last.weight, before)
        torch.testing.assert_close(
            trained.module.target.state_dict(), trained.module.actor.network.state_dict()
        )


def test_appos_minibatches_keep_each_row_in_time_order(monkeypatch):
    trained, rows = learner("algo=appo", "train.minibatch_size=10", "train.vtrace_steps=5"), []
    loss = trained.rllib.compute_loss_for_module

    def spy(**arguments):
        batch = arguments["batch"]
        rows.extend(row[: int(n)].diff() for row, n in zip(batch["slot"], batch["seq_lens"], strict=True))
        return loss(**arguments)

    monkeypatch.setattr(trained.rllib, "compute_loss_for_module", spy)
    update(trained, [fragment(n) for n in (23, 1, 5, 6)])
    assert len(rows) >= 2 * 9
    assert all((row == 1).all() for row in rows)


def test_ppos_critic_has_a_gradient_however_wrong_it_is():
    trained = learner("algo=ppo")
    bias = trained.module.critic.last.bias
    bias.data.fill_(1000)
    update(trained, [fragment(1, seed=seed, terminated=True) for seed in range(30)])
    assert bias.item() < 1000


@both
def test_a_nan_that_gets_past_validation_is_not_swallowed(algo):
    with pytest.raises(DivergedError):
        update(learner(algo), [fragment(30), fragment(1, log_probs=np.float32([np.nan]))])


@both
def test_an_update_stops_moving_the_actor_at_max_kl_where_clipping_alone_would_go_on(algo):
    played = [fragment(256)]
    states = Steps(rollout_batch.RolloutBatch(played, DISCRETE, CPU).observations(torch.arange(256)))

    def moved(max_kl):
        trained = learner(algo, "train.lr=0.003", "train.epochs=40", "train.clip=1", f"train.max_kl={max_kl}")
        actor = trained.module.actor
        before = actor.distribution(actor(states).outputs.detach(), None)
        reached = update(trained, played)["max_kl_reached"]
        return reached, float(before.kl(actor.distribution(actor(states).outputs.detach(), None)).mean())

    (reached, held), (free_reached, free) = moved(0.01), moved(100)
    assert (reached, free_reached) == (1, 0)
    assert 0.005 < held < 0.02 < 0.05 < free


@both
def test_the_gradients_of_actor_and_critic_are_each_clipped(algo):
    trained = learner(algo, "train.grad_clip=0.01", "train.epochs=1")
    update(trained, [fragment(64)])
    for network in (trained.module.actor, trained.module.critic):
        gradients = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        assert float(gradients.norm()) == pytest.approx(0.01, rel=1e-3)


@both
def test_a_snapshot_rewinds_a_learner_to_a_bit_identical_next_update(algo):
    trained = learner(algo, "train.minibatch_size=16")
    update(trained, [fragment(64)], 64)
    earlier = trained.snapshot()
    update(trained, [fragment(64, seed=1)], 128)
    expected = trained.snapshot()

    other = learner(algo, "train.minibatch_size=16")
    update(other, [fragment(40, seed=2)], 40)
    other.restore(earlier)
    update(other, [fragment(64, seed=1)], 128)
    torch.testing.assert_close(other.snapshot(), expected, rtol=0, atol=0)
    with pytest.raises(ModelError, match=r"critic\..* is absent there"):
        other.restore({name.replace("critic", "value"): array for name, array in earlier.items()})


def test_ray_is_told_to_stay_on_this_machine_before_it_loads():
    script = """
import rl_server.training.trainer
from ray._common.usage.usage_lib import usage_stats_enabled
from ray._private import auto_init_hook, ray_constants
print(usage_stats_enabled(), auto_init_hook.enable_auto_connect, ray_constants.ENABLE_RAY_CLUSTER)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], env={}, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["False", "False", "False"]


@both
def test_the_device_is_ours_to_choose_and_not_rays(algo):
    assert learner(algo, device=torch.device("meta")).device.type == "meta"


@both
@pytest.mark.parametrize("steps", [1, 2, 8])
def test_tiny_batches_and_spaces_that_rllibs_catalog_rejects_still_train(algo, steps):
    spaces = Spaces(Box(0, 255, (5, 7, 3), np.uint8), Box(-1, 1, (2, 2)))
    for each in (spaces, DISCRETE, NESTED):
        losses = update(
            learner(algo, "train.minibatch_size=2", spaces=each), [fragment(steps, each)], spaces=each
        )
        assert losses["entropy"] > 1
