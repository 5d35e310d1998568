"""The trainer against the real client's inference, with no network between them."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.core.columns import Columns

from rl_server.training.algo.minibatches import SLOT
from rl_server.training.encoder.first_version import as_tensors
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_shared.spaces.layout import Spaces
from tests.support.games import CONTINUOUS, DISCRETE, NESTED, fragment, records
from tests.support.learners import Loop, learner, update

ROW = 4


def log_probs_in_rllibs_loss(loop, fragments, weights, monkeypatch):
    """For each real step, in order, with the learner holding `weights`."""
    trained, found = loop.trainer.learner, {}
    loss = trained.rllib.compute_loss_for_module

    def spy(**arguments):
        batch, outputs = arguments["batch"], arguments["fwd_out"][Columns.ACTION_DIST_INPUTS]
        log_probs = (
            trained.module.get_train_action_dist_cls().from_logits(outputs).logp(batch[Columns.ACTIONS])
        )
        real = batch.get(Columns.LOSS_MASK, torch.ones_like(log_probs, dtype=torch.bool))
        found.update(zip(batch[SLOT][real].tolist(), log_probs[real].tolist(), strict=True))
        return loss(**arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trained.rllib, "compute_loss_for_module", spy)
        patch.setattr(trained.rllib, "step", lambda *_: [torch.zeros(())] * 2)
        patch.setattr("rl_server.training.algo.normalisation.plan_move", lambda _: None)
        trained.set_actor_weights(weights)
        update(trained, fragments, spaces=loop.spaces)
    return [found[slot] for slot in sorted(found)]


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@pytest.mark.parametrize(
    ("spaces", "memory"),
    [(DISCRETE, "none"), (CONTINUOUS, "none"), (NESTED, "none"), (NESTED, "lstm"), (DISCRETE, "attention")],
)
def test_client_and_learner_agree_on_log_probabilities(algo, spaces, memory, monkeypatch):
    """Episodes overlap, end on each side of a row's length, and get new weights on the way."""
    rows = f"model.memory_steps={ROW}", f"train.vtrace_steps={ROW}", "model.memory_size=8"
    loop = Loop(spaces, algo, "train.lr=0.01", f"model.memory={memory}", *rows)
    spaces.observation.seed(0)
    episodes = {steps: loop.episode() for steps in (1, ROW - 1, ROW, ROW + 1, 3 * ROW + 2)}
    for seed in range(3):
        loop.train([fragment(64, spaces, seed, loop.policy.memory_size)])
        for tick in range(max(episodes) + 1):
            for steps, episode in episodes.items():
                mask = (
                    [1, tick % 2, 1]
                    if spaces is DISCRETE
                    else {"z": [0, 1, 1, 0, 1]}
                    if spaces is NESTED
                    else None
                )
                if tick < steps + (seed == 0):
                    episode.act(spaces.observation.sample(), mask)
        loop.outbox.set_filter(b"run", loop.policy.version)
        fragments = loop.take()
        expected = np.concatenate([each.log_probs for each in fragments])
        found = log_probs_in_rllibs_loss(
            loop, fragments, as_tensors(loop.receiver.shared.replica), monkeypatch
        )
        assert expected.std() > 0.05
        assert found == pytest.approx(expected, abs=1e-4)
    assert all(each.memory.any() for each in fragments) == (memory != "none")


def test_the_entropy_bonus_cannot_widen_an_action_without_end():
    wild = "train.entropy=100", "train.lr=0.1", "train.epochs=30", "train.max_kl=1e9"
    trained = learner(*wild, spaces=CONTINUOUS)
    update(trained, [fragment(32, CONTINUOUS)], spaces=CONTINUOUS)
    assert trained.module.actor.network.log_std.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
def test_schedules_reach_the_optimisers_and_the_loss(algo):
    rates = (
        "train.lr=[[0, 0.02], [100, 0]]",
        "train.value_lr=0:0, 100:0.02",
        "train.entropy=[[0, 0], [50, 900]]",
    )

    # Rewards favour small actions, so only the entropy bonus can widen them.
    drawn = [fragment(1, CONTINUOUS, seed, terminated=True) for seed in range(200)]
    batch = [dataclasses.replace(each, rewards=-np.square(each.actions).sum(1)) for each in drawn]

    def moves(steps_before):
        trained = learner(algo, *rates, spaces=CONTINUOUS)
        actor, critic = trained.module.actor.network, trained.module.critic.body
        before = actor.last.weight.clone(), critic.first.weight.clone(), actor.log_std.clone()
        update(trained, batch, steps_before, CONTINUOUS)
        widened = bool((actor.log_std - before[2] > 0).all())
        return not actor.last.weight.equal(before[0]), not critic.first.weight.equal(before[1]), widened

    assert [moves(steps) for steps in (0, 50, 100)] == [
        (True, False, False),
        (True, True, True),
        (False, True, False),
    ]


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_a_failed_update_leaves_learner_and_stream_as_they_were(memory):
    loop = Loop(DISCRETE, f"model.memory={memory}")
    size = loop.policy.memory_size
    loop.train([fragment(32, memory_size=size)])
    before = loop.trainer.learner.snapshot()
    with pytest.raises(DivergedError):
        loop.train([fragment(2, memory_size=size, rewards=np.float32([1, np.nan]))])
    torch.testing.assert_close(loop.trainer.learner.snapshot(), before, rtol=0, atol=0)
    loop.train([fragment(32, memory_size=size)])
    assert loop.receiver.version == 2


def test_finite_weights_that_give_no_finite_policy_are_never_published(monkeypatch):
    loop = Loop(DISCRETE)
    loop.train([fragment(32)])
    learner, before = loop.trainer.learner, loop.trainer.state()

    def overflow(*arguments, update=loop.trainer._update):
        figures = update(*arguments)
        learner.module.actor.preprocessor.scales[0].log_std.fill_(torch.nan)
        return figures

    with monkeypatch.context() as patch, pytest.raises((DivergedError, torch.linalg.LinAlgError)):  # noqa: PT012
        patch.setattr(loop.trainer, "_update", overflow)
        loop.train([fragment(32)])
    np.testing.assert_equal(loop.trainer.state(), before)
    loop.train([fragment(32)])
    assert loop.receiver.version == 2


def test_rare_values_of_different_sizes_stay_different():
    spaces = Spaces(Dict(picture=Box(0, 255, (32, 32), np.uint8), number=Box(0, 255)), Discrete(2))
    trained, steps = learner(spaces=spaces), fragment(500, spaces)
    for name in spaces.observations.fields:
        steps.observations[name] = 0
        steps.observations[name][:3, 0] = 64, 128, 255
    update(trained, [steps], spaces=spaces)
    seen = trained.module.actor.preprocessor(
        torch.from_numpy(spaces.observations.flatten(steps.observations[:3]))
    )
    assert (seen.numbers[:, 0].diff() > 1).all()
    assert (seen.images[0][:, 0, 0, 0].diff() > 1).all()


def test_normalisers_that_were_never_fitted_are_not_inherited():
    trained = learner()
    trained.module.inherit(learner().module.actor.weights(), steps=0)
    update(trained, [fragment(32, observations=records(np.full((33, 4), 1000)))])
    assert trained.module.actor.preprocessor.scales[0].mean.tolist() == [1000] * 4


def test_normalisers_can_be_switched_off():
    trained = learner("model.normalise=off", "train.normalise_returns=false")
    update(trained, [fragment(32)])
    observations = torch.tensor([[100.0, -7, 0, 3]])
    assert trained.module.actor.preprocessor(observations).numbers.equal(observations)
    assert trained.module.critic.in_reward_units(torch.tensor(5.0)) == 5


def test_running_statistics_in_pieces_equal_those_of_all_samples_at_once():
    samples, moments = 1e6 + torch.randn(100, 3, dtype=torch.float64).cumsum(0), RunningMeanStd((3,))
    for piece in samples.split([1, 60, 39]):
        moments.add(piece)
    torch.testing.assert_close((moments.std, moments.mean), torch.std_mean(samples, dim=0, correction=0))


def test_rescaling_the_critic_changes_no_prediction():
    module = learner().module
    critic, seen = module.critic, module.actor.preprocessor(torch.randn(5, 4))
    critic.rescale(torch.tensor([1.0, 30.0]))
    before = critic.in_reward_units(critic(seen, []))
    critic.rescale(torch.tensor([-500.0, 90.0]))
    torch.testing.assert_close(critic.in_reward_units(critic(seen, [])), before, rtol=0, atol=1e-3)
