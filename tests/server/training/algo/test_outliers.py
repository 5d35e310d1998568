"""Glitches must not end learning, and rare but real values must still be learned."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rl_server.training.algo import normalisation
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.model.outliers import RecentRewards
from rl_shared.spaces.layout import Spaces
from tests.support.bandit import SPACES, Bandit, sign_of
from tests.support.games import fragment, records
from tests.support.learners import CPU, learner
from tests.support.waiting import bounded_by_steps

pytestmark = bounded_by_steps
both = pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])


class Statistics:
    """A learner's normaliser, given batches of observations and no training."""

    def __init__(self, spaces=SPACES):
        self.module, self.spaces = learner(spaces=spaces).module, spaces
        self.normaliser, self.outliers, self.resets = self.module.actor.preprocessor.normalisers[0], 0, 0
        self._fragment = fragment(1, spaces)

    def add(self, seen, share=1.0):
        steps = {"observations": records([*seen, seen[-1]], self.spaces)}
        for name in ("actions", "rewards", "log_probs"):
            steps[name] = getattr(self._fragment, name).repeat(len(seen), 0)
        batch = RolloutBatch([fragment(1, self.spaces, **steps)], self.spaces, CPU)
        metrics = normalisation.add_observations(self.module, batch, share)
        self.outliers += metrics["observation_outliers"]
        self.resets += metrics["normalisers_reset"]
        if move := normalisation.plan_move(self.module):
            move(1.0)

    @property
    def std(self):
        return self.normaliser.log_std.exp().flatten().numpy()


@pytest.mark.parametrize("first_glitch", [0, 70])
@pytest.mark.parametrize("glitch", [1e6, -3e38])
@pytest.mark.parametrize("steps", [1, 15])
def test_glitches_are_counted_and_kept_out_of_the_statistics(first_glitch, glitch, steps):
    statistics, rng = Statistics(), np.random.default_rng(0)
    for batch in range(first_glitch + 4):
        seen = rng.normal(50, 2, (500, 4))
        if batch >= first_glitch:
            seen[100 : 100 + steps, 0] = glitch
        statistics.add(seen)
    assert (statistics.outliers, statistics.resets) == (4 * steps, 0)
    assert statistics.std == pytest.approx([2] * 4, rel=0.15)
    assert statistics.normaliser.mean.tolist() == pytest.approx([50] * 4, abs=0.5)


def test_a_whole_batch_of_nonsense_changes_nothing():
    statistics, rng = Statistics(), np.random.default_rng(0)
    for batch in range(40):
        statistics.add(rng.normal(0, 1e6 if batch == 30 else 1, (100, 4)))
    assert statistics.outliers == 400
    assert statistics.std == pytest.approx([1] * 4, rel=0.15)


def test_a_lasting_change_of_scale_is_followed_up_and_down():
    statistics, rng = Statistics(), np.random.default_rng(0)
    for scale, batches in ((1, 64), (1000, 20), (1, 70)):
        for _ in range(batches):
            statistics.add(rng.normal(0, scale, (100, 4)))
        assert ((statistics.std > 0.3 * scale) & (statistics.std < 1.2 * scale)).all()


def test_ordinary_values_of_many_shapes_are_no_outliers():
    statistics, rng = Statistics(), np.random.default_rng(0)
    for batch in range(100):
        clock = batch + np.linspace(0, 1, 200)
        flag = rng.random(200) < 0.0005
        statistics.add(np.stack([clock, flag, 1e5 + rng.normal(size=200), rng.integers(0, 3, 200) * 1e4], 1))
    assert (statistics.outliers, statistics.resets) == (0, 0)


def test_a_glitch_in_a_feature_that_had_never_changed_is_forgotten_once_it_does():
    statistics = Statistics()
    for value in (1e6, 1, 1, 1):
        seen = np.zeros((500, 4))
        seen[7, 0] = value
        statistics.add(seen)
    assert statistics.normaliser(torch.eye(4)[0])[0] == pytest.approx(9, abs=0.5)


def test_the_far_plane_of_a_depth_image_does_not_flatten_it():
    spaces = Spaces(Box(0, 1, (12, 12, 1), np.float32), Discrete(2))
    statistics, seen = Statistics(spaces), np.random.default_rng(0).random((50, 12, 12, 1))
    seen[:, 0, 0] = 1e30
    statistics.add(seen)
    assert statistics.outliers == 50
    assert statistics.std == pytest.approx([12**-0.5], rel=0.1)


@both
def test_learning_goes_on_through_glitches_that_keep_coming(algo):
    bandit = Bandit(algo)
    # Unlearning the first rule takes 24 updates without any glitch too.
    for rule, updates in ((sign_of(0), 8), (sign_of(1), 24)):
        for batch in range(updates):
            seen = bandit.observations()
            seen[1, :2] = 1e6
            metrics = bandit.train(rule, seen, bonus=1e9 * (batch % 8 == 0))
            assert (metrics["observation_outliers"], metrics["reward_outliers"]) == (2, batch % 8 == 0)
        assert bandit.accuracy(rule) > 0.9


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_flag_that_is_seldom_set_is_learned(noise):
    """Action 0 is right, except in the one step of a batch in which the flag is set."""

    def rule(seen, actions):
        return np.where(seen[:, 3] > 0.5, 20.0 * actions, 0.1 * (1 - actions))

    bandit = Bandit()
    for batch in range(25):
        seen = bandit.observations() * np.float32([1, 1, 1, noise])
        seen[9, 3] = batch > 1
        bandit.train(rule, seen)
    plain = bandit.observations() * np.float32([1, 1, 1, 0])
    assert bandit.policy(plain)[:, 0].mean() > 0.9
    assert bandit.policy(plain + np.float32([0, 0, 0, 1]))[:, 1].mean() > 0.9


@both
@pytest.mark.parametrize(("jackpot", "best"), [(1e6, 1), (10, 0)])
def test_a_jackpot_is_taken_at_its_expected_value(algo, jackpot, best):
    """Action 0 pays 1. Action 1 pays the jackpot once in 50 times."""
    bandit = Bandit(algo)
    bandit.learn(lambda _, actions: np.where(actions, jackpot * (bandit.rng.random(256) < 0.02), 1.0), 15)
    assert bandit.policy(bandit.observations())[:, best].mean() > 0.8


def test_a_reward_is_clipped_until_a_quarter_of_the_batches_have_one_like_it():
    recent, plain, jackpot = RecentRewards(), torch.ones(100), torch.ones(100)
    jackpot[0] = 1e6
    for _ in range(64):
        recent.add(plain, terminations=100, gamma=1)
    limits = [recent.add(jackpot, terminations=100, gamma=1).max_reward for _ in range(16)]
    assert limits[:15] == pytest.approx([60] * 15, rel=1e-3)
    assert limits[15] > 1e6


@pytest.mark.parametrize("part", [1536, 128, 24])
def test_a_win_every_other_batch_is_not_clipped_however_few_steps_come_at_a_time(part):
    recent, rewards = RecentRewards(), torch.zeros(20 * 1536)
    rewards[::50], rewards[2999::3000] = 1, 1000
    for each in rewards.split(part):
        recent.add(each, int((each == 1000).sum()), 0.99, share=part / 1536)
    assert 30_000 < recent.limits().max_reward < 100_000


def test_a_position_that_grows_is_no_outlier_however_few_steps_come_at_a_time():
    torch.manual_seed(0)
    statistics, positions = Statistics(), np.arange(12_000.0)[:, None] * np.ones(SPACES.observation.shape)
    for each in np.split(positions, 1000):
        statistics.add(each, share=len(each) / 1536)
    assert statistics.resets == 0
    assert statistics.std == pytest.approx(positions.std(0), rel=0.1)


def test_the_only_rewards_of_a_sparse_game_are_never_clipped():
    recent = RecentRewards()
    for batch in range(200):
        rewards = torch.zeros(100)
        rewards[0] = 1e4 * (batch % 50 == 49)
        assert recent.add(rewards, terminations=1, gamma=0.99).max_reward > 1e4


def as_format_1(snapshot):
    kept = {name: each for name, each in snapshot.items() if not name.startswith("module.recent_")}
    return kept | {"module.observed.0.count": kept["module.observed.0.count"][0]}


@both
def test_a_stored_run_that_outliers_have_spoiled_recovers(algo):
    spoiled = Bandit(algo)
    spoiled.learn(sign_of(0), 6)
    module = spoiled.learner.module
    module.observed[0].add(torch.full((1, 4), 1e6))
    normalisation.plan_move(module)(1.0)
    module.critic.rescale(torch.tensor([1e9]))
    module.critic.last.weight.data.normal_(std=0.01)
    assert spoiled.accuracy(sign_of(0)) < 0.6

    resumed = Bandit(algo)
    resumed.learner.restore(as_format_1(spoiled.learner.snapshot()))
    metrics = resumed.learn(sign_of(1), 16)
    assert [sum(each[name] for each in metrics) for name in ("normalisers_reset", "critic_reset")] == [4, 1]
    assert resumed.accuracy(sign_of(1)) > 0.9


def test_a_healthy_stored_run_keeps_its_statistics_though_its_next_batches_cover_little():
    earlier, resumed = Bandit(), Bandit()
    earlier.learn(sign_of(0), 4)
    resumed.learner.restore(as_format_1(earlier.learner.snapshot()))
    for centre in (0.9, 0.8, -0.9):
        metrics = resumed.train(sign_of(0), np.float32(centre + 0.02 * resumed.observations()))
        assert metrics["observation_outliers"] + metrics["normalisers_reset"] + metrics["critic_reset"] == 0
    assert resumed.learner.module.observed[0].count.tolist() == [7 * 256] * 4
