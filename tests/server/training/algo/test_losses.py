"""Both losses and their gradients, against the papers' formulas written out one step at a time."""

import copy
import dataclasses
import math
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytest
import torch

from rl_server.training.model.actor_critic import Steps
from tests.support.games import DISCRETE, fragment
from tests.support.learners import learner, update

GAMMA, LAMBDA, CLIP, ENTROPY, VTRACE_STEPS = 0.9, 0.8, 0.1, 0.05, 4
SETTINGS = (
    f"train.gamma={GAMMA}",
    f"train.gae_lambda={LAMBDA}",
    f"train.clip={CLIP}",
    f"train.entropy={ENTROPY}",
    f"train.vtrace_steps={VTRACE_STEPS}",
    # Each minibatch is the whole batch, and moves the policy far enough for the next to meet the clip.
    "train.minibatch_size=1000",
    "train.epochs=4",
    "train.lr=0.02",
    "train.value_lr=0.02",
    "train.max_kl=100",
)


class Step(NamedTuple):
    reward: float
    gamma: float
    """0 where the episode has terminated."""
    mu: float
    pi: torch.Tensor
    entropy: torch.Tensor
    value: torch.Tensor
    next_value: float


def evaluate(actor, critic, played):
    """Returns the fragment's steps with what these networks make of them. Values are in reward units."""
    seen = torch.from_numpy(DISCRETE.observations.flatten(played.observations))
    policies = actor(Steps(seen)).outputs.double().softmax(1)
    values = critic(actor.preprocessor(seen), []).double() * critic.returns.std + critic.returns.mean
    return [
        Step(
            reward=float(played.rewards[t]),
            gamma=0 if played.terminated and t == played.steps - 1 else GAMMA,
            mu=math.exp(played.log_probs[t]),
            pi=policies[t, int(played.actions[t, 0])],
            entropy=-(policies[t] * policies[t].log()).sum(),
            value=values[t],
            next_value=values[t + 1].item(),
        )
        for t in range(played.steps)
    ]


def gae(steps):
    """Schulman et al. 2016, equation 16."""
    errors = [step.reward + step.gamma * step.next_value - step.value.item() for step in steps]
    return [
        sum((GAMMA * LAMBDA) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(steps))
    ]


def surrogate(ratio, advantage):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)


def ppo_losses(now, before, return_std):
    """The decoupled objective of Hilton et al. 2022, with its importance weight capped at 2."""
    advantages = np.concatenate([gae(steps) for steps in before])
    for step, old, advantage in zip(chain(*now), chain(*before), advantages, strict=True):
        normalised = (advantage - advantages.mean()) / advantages.std()
        policy_loss = -min(old.pi.item() / step.mu, 2) * surrogate(step.pi / old.pi.item(), normalised)
        value_loss = ((step.value - (old.value.item() + advantage)) / return_std) ** 2
        yield policy_loss + value_loss - ENTROPY * step.entropy


def vtrace(steps):
    """Espeholt et al. 2018, equation 1 with the lambda of their remark 2, and half of mu in place of mu.

    Returns each step's advantage and target.
    """
    rho = [min(2 * step.pi.item() / step.mu, 1) for step in steps]
    errors = [step.reward + step.gamma * step.next_value - step.value.item() for step in steps]
    corrections = [
        sum((GAMMA * LAMBDA) ** (t - s) * math.prod(rho[s : t + 1]) * errors[t] for t in range(s, len(steps)))
        for s in range(len(steps) + 1)
    ]
    return [
        (errors[s] + GAMMA * LAMBDA * corrections[s + 1], step.value.item() + corrections[s])
        for s, step in enumerate(steps)
    ]


def appo_losses(now, before, return_std):
    """The objective of Luo et al. 2020, with normalised advantages and an importance weight capped at 2."""
    advantages, targets = np.concatenate([vtrace(steps) for steps in before]).T
    for step, old, advantage, target in zip(chain(*now), chain(*before), advantages, targets, strict=True):
        weighted = min(old.pi.item() / step.mu, 2) * (advantage - advantages.mean()) / advantages.std()
        ratio = min(step.mu / old.pi.item(), 2) * step.pi / step.mu
        value_loss = ((step.value - target) / return_std) ** 2
        yield -surrogate(ratio, weighted) + value_loss - ENTROPY * step.entropy


def played_by(module, first_seed):
    """Fragments that terminate and fragments that are cut, with this policy's log-probabilities."""
    fragments = []
    for seed, steps in enumerate((9, 1, 4, 6, 3, 11), first_seed):
        made = fragment(steps, seed=seed, terminated=seed % 2 == 0)
        log_probs = [step.pi.log().item() for step in evaluate(module.actor, module.critic, made)]
        fragments.append(
            dataclasses.replace(made, log_probs=np.float32(log_probs), rewards=5 * made.rewards + 3)
        )
    return fragments


@pytest.mark.parametrize("lag", [0, 12])
@pytest.mark.parametrize(("algo", "losses"), [("ppo", ppo_losses), ("appo", appo_losses)])
def test_every_minibatch_has_the_formulas_loss_and_gradient(algo, losses, lag, monkeypatch):
    trained = learner(f"algo={algo}", *SETTINGS)
    actor, critic, take_step = trained.module.actor, trained.module.critic, trained.rllib.step
    update(trained, played_by(trained.module, 0))
    fragments = played_by(trained.module, 10)
    for version in range(lag):
        update(trained, played_by(trained.module, 20 + 10 * version))
    before, clip_fractions, norms = [], [], []

    def checked_step(loss, names, max_norm):
        now = [evaluate(actor, critic, each) for each in fragments]
        if not before:
            before.extend(evaluate(*copy.deepcopy((actor, critic)), each) for each in fragments)
        expected = torch.stack(list(losses(now, before, float(critic.returns.std)))).mean()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        networks = [list(each.parameters()) for each in (actor, critic)]
        wanted = [torch.autograd.grad(expected, each, retain_graph=True) for each in networks]
        norms.append([torch.cat([part.flatten() for part in each]).norm().item() for each in wanted])
        states = [trained.rllib.get_optimizer(optimizer_name=name).state for name in names]
        momenta = [[state[p]["exp_avg"] for p in each] for state, each in zip(states, networks, strict=True)]
        earlier = copy.deepcopy(momenta)
        found_norms = take_step(loss, names, max_norm)
        # Adam's momentum shows the gradient that it was given, which is clipped for each network.
        for old, new, gradients, norm in zip(earlier, momenta, wanted, norms[-1], strict=True):
            given = [(after - 0.9 * first) / 0.1 for first, after in zip(old, new, strict=True)]
            clipped = [each * min(max_norm / norm, 1) for each in gradients]
            torch.testing.assert_close(given, clipped, atol=1e-5, rtol=1e-3)
        pairs = zip(chain(*now), chain(*before), strict=True)
        clip_fractions.append(
            np.mean([abs(step.pi.item() / old.pi.item() - 1) > CLIP for step, old in pairs])
        )
        return found_norms

    monkeypatch.setattr(trained.rllib, "step", checked_step)
    metrics = update(trained, fragments)

    # The data must reach every branch of the formulas.
    assert len(norms) == 4
    assert np.max(norms) > trained.settings.train.grad_clip
    assert clip_fractions[0] == 0 < clip_fractions[-1]
    weights = [step.pi.item() / step.mu for step in chain(*before)]
    assert not lag or (min(weights) < 0.25 and max(weights) > 2)

    advantages = np.concatenate([gae(steps) for steps in before])
    returns = advantages + [step.value.item() for step in chain(*before)]
    assert metrics["explained_variance"] == pytest.approx(1 - advantages.var() / returns.var(), abs=1e-4)
    assert metrics["clip_fraction"] == pytest.approx(np.mean(clip_fractions))
    assert [metrics["grad_norm"], metrics["value_grad_norm"]] == pytest.approx(np.mean(norms, 0), rel=1e-3)


@pytest.mark.parametrize("algo", ["algo=ppo", "algo=appo"])
@pytest.mark.parametrize("log_prob", [-200, 0])
def test_a_client_whose_policy_is_far_from_the_learners_leaves_the_weights_finite(algo, log_prob):
    trained = learner(algo, *SETTINGS, "model.memory=lstm")
    size = trained.module.actor.memory_size
    with torch.no_grad():
        trained.module.actor.network.last.bias[0] = 150
    trained.sync_target_network()
    far = [
        fragment(steps, seed=steps, memory_size=size, log_probs=np.full(steps, log_prob, np.float32))
        for steps in (2, 7, 20)
    ]
    assert math.isfinite(update(trained, far)["grad_norm"])
