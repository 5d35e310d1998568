"""Learning from stored play alone: the games here are played once, at random, and never again."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rl_server.training.algo import replay_update
from rl_server.training.algo.replay_update import lambda_returns
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.algo.update import update
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.distribution import DistributionFactory
from rl_shared.spaces.layout import Spaces
from tests.support import models, puzzles
from tests.support.games import DISCRETE, NESTED, PRIVILEGED, fragment
from tests.support.learners import CPU, Loop, learner

QUICK = "train.lr=0.003", "replay.critic_lr=0.01", "model.hidden=32,32"


def replayed(game, *assignments, rounds=40):
    loop = Loop(game.spaces, *QUICK, *assignments)
    while len(loop.outbox) < 512:
        game(loop.episode(), loop.rng)
    loop.replay(played := loop.take(), rounds * [played])
    return loop


def actor_of(loop):
    return torch.cat([each.flatten() for each in loop.trainer.learner.module.actor.network.parameters()])


def test_the_returns_are_pengs_q_lambda():
    fragments = [fragment(5, seed=0, terminated=True), fragment(1, seed=1), fragment(4, seed=2)]
    rollout, values = RolloutBatch(fragments, DISCRETE, CPU), torch.arange(13.0).double()
    found, first = lambda_returns(rollout, rollout.rewards.double(), values, 0.9), 0
    for each in fragments:
        expected = values[first + each.steps]
        for t in reversed(range(each.steps)):
            following = 0.3 * values[first + t + 1] + 0.7 * expected
            expected = float(each.rewards[t]) + (
                0 if each.terminated and t == each.steps - 1 else 0.9 * following
            )
            assert float(found[first + t]) == pytest.approx(float(expected))
        first += each.steps + 1


@puzzles.with_spaces(Discrete(1), Box(-np.inf, np.inf))
def unbounded(episode, _):
    episode.reward(1 - (episode.act(0)[0] - 1.6) ** 2)
    episode.end()


@pytest.mark.parametrize(
    ("game", "assignments", "goal"),
    [
        pytest.param(puzzles.guessing(), ["algo=appo"], 0.95, id="appo"),
        pytest.param(puzzles.guessing(300_000, 1000), [], 0.95 * 300_000, id="large-scales"),
        pytest.param(puzzles.highest_legal, [], 0.95, id="masks"),
        pytest.param(puzzles.mixed, [], 0.85, id="choice-and-number"),
        pytest.param(puzzles.spotting((10, 12), True), ["model.pool_grids=true"], 0.95, id="grid"),
        pytest.param(unbounded, [], 0.85, id="unbounded"),
    ],
)
def test_it_learns(game, assignments, goal):
    assert replayed(game, *assignments).score(game) > goal


def test_a_number_without_bounds_is_not_drawn_back_to_zero():
    loop = Loop(unbounded.spaces, *QUICK)
    loop.trainer.learner.module.actor.network.last.bias.data += 50
    indifferent = fragment(64, unbounded.spaces, rewards=np.zeros(64, np.float32))
    loop.replay([], 30 * [[indifferent]])
    assert loop.trainer.learner.module.actor.network.last.bias.item() > 49.95


@pytest.mark.parametrize(
    ("steps", "has_had_fresh_update", "gamma"),
    [(0, False, 0.95), (6000, False, 0.98), (10**6, False, 0.995), (0, True, 0.995)],
)
def test_the_horizon_of_a_new_policy_grows_with_its_play(monkeypatch, steps, has_had_fresh_update, gamma):
    made, used, batch = learner(), [], RolloutBatch([fragment(8)], DISCRETE, CPU)
    monkeypatch.setattr(
        replay_update, "lambda_returns", lambda *given: used.append(given[-1]) or lambda_returns(*given)
    )
    if has_had_fresh_update:
        update(made, batch, 0)
    replay_update.replay_update(made, batch, steps)
    assert used == [pytest.approx(gamma)]


def test_draws_are_legal_in_proportion_and_independent_between_branches():
    torch.manual_seed(0)
    probabilities = torch.tensor([0, 0.25, 0.75, 0, 0.5, 0.5])
    distributions = DistributionFactory(Spaces(Discrete(1), MultiDiscrete([4, 2])).actions)
    outputs = distributions.masked(probabilities.log().expand(2000, 1, -1), probabilities > 0)
    first, second = distributions.from_logits(outputs).sample(8).unbind(-1)
    assert first.sort().values.unique(dim=0).tolist() == [[1, 1, 2, 2, 2, 2, 2, 2]]
    assert second.sum(1).unique().tolist() == [4]
    assert float(second[first == 1].mean()) == pytest.approx(0.5, abs=0.03)


def test_it_learns_a_speed_that_one_observation_does_not_show():
    @puzzles.with_spaces(Box(-2, 2), Discrete(2))
    def game(episode, rng):
        place, direction = rng.uniform(-1, 1), rng.integers(2)
        episode.act([place])
        episode.reward(episode.act([place + 0.4 * direction - 0.2]) == direction)
        episode.end()

    assert replayed(game, "model.memory=lstm", "model.memory_size=16", rounds=180).score(game) > 0.95


def test_it_learns_to_remember():
    loop = replayed(puzzles.recall, "model.memory=lstm", "model.memory_size=16", "train.lr=0.0003", rounds=75)
    assert loop.score(puzzles.recall) > 0.95


@pytest.mark.parametrize(("truncated", "best_first_action"), [(True, 0), (False, 1)])
def test_a_time_limit_is_no_end(truncated, best_first_action):
    loop = replayed(puzzles.cashing_out(truncated), "train.gamma=0.9" if truncated else "train.gamma=0.7")
    assert loop.episode(training=False, explore=False).act(0) == best_first_action


def test_the_policy_goes_on_trying_other_choices():
    game = puzzles.guessing()
    assert 0.7 < replayed(game, rounds=100).score(game, 400, explore=True) < 0.99


def test_an_actor_that_has_learned_from_fresh_batches_waits_for_the_action_critic():
    loop, batch = Loop(DISCRETE), [fragment(64)]
    loop.train(batch)
    before = actor_of(loop)
    loop.replay([], 16 * [batch])
    assert actor_of(loop).equal(before)
    loop.replay([], [batch])
    assert not actor_of(loop).equal(before)


@pytest.mark.parametrize(
    ("spaces", "assignments", "factory"),
    [
        (NESTED, ["model.memory=attention", "model.memory_size=4", "model.memory_steps=4"], None),
        (PRIVILEGED, ["model.critic_only=secret"], models.pointer_and_critic),
    ],
    ids=["nested-attention", "custom"],
)
def test_it_trains_the_actor_and_the_action_critic_of_any_model(spaces, assignments, factory):
    loop = Loop(spaces, *assignments, factory=factory)
    batch = [fragment(9, spaces, seed, loop.policy.memory_size) for seed in range(3)]
    before = loop.trainer.learner.snapshot()
    loop.replay(batch, [batch, batch])
    after = loop.trainer.learner.snapshot()
    changed = {name.split(".")[1] for name, tensor in before.items() if not tensor.equal(after[name])}
    assert {"actor", "action_critic"} <= changed


def test_a_round_that_diverges_undoes_the_whole_update():
    loop, bad = Loop(DISCRETE), fragment(4, rewards=np.full(4, np.nan, np.float32))
    before = loop.trainer.state()
    with pytest.raises(DivergedError):
        loop.replay([fragment(8)], [[fragment(8)], [bad]])
    np.testing.assert_equal(loop.trainer.state(), before)


def test_a_stored_step_that_gives_nan_fails_one_update_and_is_then_avoided():
    loop, good, bad = Loop(DISCRETE, "model.normalise=false"), fragment(8), fragment(4)
    bad.observations.view(np.float32)[5] = 1e30
    with pytest.raises(DivergedError):
        loop.replay([bad], [[good]])
    loop.replay([good], 3 * [[bad, good]])
    assert loop.trainer.learner.module.replay.steps == 4 * 8


@pytest.mark.parametrize("other_rewards", [0, 1])
def test_a_glitch_in_the_first_rewards_does_not_spoil_the_action_critic(other_rewards):
    loop, rewards = Loop(DISCRETE, "train.batch_size=64"), np.full(64, other_rewards, np.float32)
    rewards[5] = 1e9
    first = fragment(64, rewards=rewards)
    for new in first, fragment(64):
        loop.replay([new], [[first]])
    assert loop.trainer.learner.module.action_critic.std < 1000


@pytest.mark.parametrize(("minibatch_size", "gradient_steps"), [(32, 16), (1024, 2)])
def test_replay_keeps_to_a_small_minibatch_size(minibatch_size, gradient_steps):
    made = learner(f"train.minibatch_size={minibatch_size}")
    replay_update.replay_update(made, RolloutBatch([fragment(512)], DISCRETE, CPU), 0)
    assert made.snapshot()["adam.actor.network.last.bias.step"] == gradient_steps


def test_replay_may_be_turned_on_and_off_between_starts():
    on, off = learner(), learner("train.replay=off")
    assert off.module.action_critic is None
    for source, target in (on, off), (off, on):
        source.module.actor.network.last.bias.data += 1
        target.restore(source.snapshot())
        assert target.module.actor.network.last.bias.equal(source.module.actor.network.last.bias)
