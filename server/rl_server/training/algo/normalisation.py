"""Keeps the statistics of observations and returns up to date, and outliers out of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_server.config.settings import TrainSettings
from rl_server.training.algo.forward_pass import Predictions
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.algo.trust_region import TrustRegion
from rl_server.training.model.actor_critic import Actor
from rl_server.training.model.outliers import Fences, RecentObservations
from rl_server.training.model.preprocessor import Normaliser
from rl_server.training.model.running_mean_std import RunningMeanStd
from rl_server.training.rllib.module import ActorCriticModule

_MOVE_KL_SHARE = 0.25


def add_rollout(
    module: ActorCriticModule, rollout: RolloutBatch, train: TrainSettings, share: float = 1.0
) -> tuple[Tensor, dict[str, float]]:
    """Adds a `share` of a batch to all the statistics. Returns its rewards [slots] to learn, and metrics."""
    metrics = add_observations(module, rollout, share)
    if not train.normalise_returns:
        return rollout.rewards, metrics
    rewards, reward_metrics = clip_rewards(module, rollout, train.gamma, share)
    return rewards, metrics | reward_metrics


def add_observations(
    module: ActorCriticModule, rollout: RolloutBatch, share: float = 1.0
) -> dict[str, float]:
    """Adds the rollout's observations to the running statistics, except for outliers. Returns metrics.

    The model still sees an outlier, clipped by its normaliser, so a rare but real value can be learned.
    """
    statistics = [each for _, each in module.normalisers()]
    bounds, resets, outliers = {}, 0, 0
    for index, fences in _update_fences(module, rollout, share).items():
        spoiled = (statistics[index].std > fences.max_std) & (statistics[index].count > 0)
        resets += int(spoiled.sum())
        statistics[index].reset(spoiled)
        bounds[index] = _inlier_bounds(statistics[index], fences)
        # An extreme that once passed for ordinary must not keep the normaliser wide.
        statistics[index].low.clamp_(min=bounds[index][0])
        statistics[index].high.clamp_(max=bounds[index][1])

    for chunk in rollout.step_observations():
        for index, samples in enumerate(module.normaliser_samples(chunk)):
            skip = None
            if index in bounds:
                skip = (samples < bounds[index][0]) | (samples > bounds[index][1])
                outliers += int(skip.sum())
            statistics[index].add(samples, skip)
    return {"observation_outliers": outliers, "normalisers_reset": resets}


def _update_fences(module: ActorCriticModule, rollout: RolloutBatch, share: float) -> dict[int, Fences]:
    """Samples the rollout, and returns the fences of each normaliser that needs them, by its index."""
    recent = list[Any](module.recent_observations)
    candidates: dict[int, list[Tensor]] = {i: [] for i, may in enumerate(module.may_have_outliers()) if may}
    for chunk in rollout.step_observations() if candidates else ():
        samples = module.normaliser_samples(chunk)
        for index, drawn in candidates.items():
            drawn.append(RecentObservations.sample_changes(samples[index]))
    for index, drawn in candidates.items():
        recent[index].add(drawn, share)
    return {index: recent[index].fences() for index in candidates}


def _inlier_bounds(statistics: RunningMeanStd, fences: Fences) -> tuple[Tensor, Tensor]:
    """Widens the fences to all that the run's own statistics find ordinary, though it is not recent."""
    reach = (Normaliser.CLIP * statistics.std).where(statistics.count > 0, -torch.inf)
    return fences.low.minimum(statistics.mean - reach), fences.high.maximum(statistics.mean + reach)


def plan_move(module: ActorCriticModule) -> Callable[[float], None] | None:
    """Returns a function that sets all normalisers a fraction of the way to their running statistics.

    Returns None if they are there already.
    """
    moves = [move for each, statistics in module.normalisers() if (move := each.plan_move(statistics))]

    def move_all(fraction: float) -> None:
        for move in moves:
            move(fraction)

    return move_all if moves else None


def move_within_kl(
    move: Callable[[float], None],
    before: Predictions,
    predict: Callable[[], Predictions],
    rollout: RolloutBatch,
    actor: Actor,
    train: TrainSettings,
) -> Predictions:
    """Makes the move of `plan_move`. That changes the policy too, so it may use only a share of `max_kl`."""
    region = TrustRegion(before, rollout, actor.distributions)
    return region.line_search(move, predict, _MOVE_KL_SHARE * train.max_kl)[0]


def clip_rewards(
    module: ActorCriticModule, rollout: RolloutBatch, gamma: float, share: float
) -> tuple[Tensor, dict[str, float]]:
    """Returns the rewards [slots] with outliers clipped, and metrics. Resets a critic that they spoiled."""
    terminations = int(rollout.terminated.sum())
    limits = module.recent_rewards.add(rollout.rewards[rollout.is_step], terminations, gamma, share)
    returns = module.critic.returns
    # Such a critic's errors are larger than any real return, so nothing that it predicts is worth keeping.
    if spoiled := bool(returns.count and returns.std > limits.max_std):
        module.critic.reset()
    # Stored play may differ much from recent play, so Q is spoiled only past what clipped rewards add up to.
    if module.action_critic is not None and (1 - gamma) * module.action_critic.std > limits.max_reward:
        module.action_critic.reset()
        spoiled = True
    rewards = rollout.rewards.double()
    metrics = {
        "reward_outliers": int((rewards.abs() > limits.max_reward).sum()),
        "critic_reset": int(spoiled),
    }
    return rewards.clamp(-limits.max_reward, limits.max_reward), dict(metrics)
