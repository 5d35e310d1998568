"""No update moves the policy by more than `train.max_kl`, whatever moves it."""

import numpy as np
import pytest

from tests.support.bandit import Bandit, sign_of

pytestmark = pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])


def train_and_measure(bandit, rule, seen):
    before = bandit.policy(seen)
    metrics = bandit.train(rule, seen)
    return metrics, (before * np.log(before / bandit.policy(seen))).sum(1).mean()


@pytest.mark.parametrize("lr", [0, 0.003])
def test_a_move_of_the_normalisers_stays_within_the_limit_and_still_arrives(algo, lr):
    bandit = Bandit(algo, f"train.lr=0:0.003,2000:0.003,2001:{lr}", "train.max_kl=0.1")
    bandit.learn(sign_of(0), 7)
    # The play moves to the right, so the running mean does, and with it the line between the two actions.
    kls = [train_and_measure(bandit, sign_of(0), bandit.observations(1024) + 0.9)[1] for _ in range(4)]
    kls += [train_and_measure(bandit, sign_of(0), bandit.observations(64) + 0.6)[1] for _ in range(12)]
    assert 0.015 < max(kls) < 0.1001
    module = bandit.learner.module
    assert module.actor.preprocessor.normalisers[0].mean == pytest.approx(module.observed[0].mean, abs=0.05)


@pytest.mark.parametrize("epochs", [1, 4])
def test_one_huge_step_is_taken_back_to_the_limit(algo, epochs):
    bandit = Bandit(algo, "train.lr=0.3", f"train.epochs={epochs}", "train.minibatch_size=256")
    metrics, kl = train_and_measure(bandit, sign_of(0), bandit.observations())
    assert metrics["max_kl_reached"] == 1
    assert 0.079 < kl < 0.1001
