"""One round of learning from stored play, from top to bottom.

Stored actions were chosen by policies that may be long gone, so the actor cannot learn from them as
`update.py` does. Instead they teach an action-value function Q. The actor then draws new actions in the
stored states, and learns from Q's opinion of them, with PPO's clipped loss around pi_old, the policy as the
round begins. The draws come from pi_old itself, and for such actions APPO's loss is the same as PPO's.

A round is one step of fitted policy iteration. All targets are computed before its first gradient step, so Q
needs no target network.
"""

import math
from functools import partial

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from rl_server.training.algo import minibatches, normalisation
from rl_server.training.algo.forward_pass import Predictions, forward_pass
from rl_server.training.algo.imitation import BehaviourCloning
from rl_server.training.algo.learner import Learner, TrainResult
from rl_server.training.algo.minibatches import Batch
from rl_server.training.algo.returns import discounted_sums, explained_variance
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.model.action_critic import ActionCritic
from rl_server.training.model.actor_critic import DivergedError, Network
from rl_server.training.model.custom import MIN_LOGIT
from rl_server.training.model.distribution import DistributionFactory
from rl_server.training.rllib.learners import ACTION_CRITIC
from rl_server.training.rllib.module import ACTION_MASK, TAKEN_ACTIONS
from rl_shared.rollouts.fragment import Fragment

_MAX_MINIBATCH_STEPS = 256
_DRAWS = 8
"""How many actions the actor draws in each state."""
_LAMBDA = 0.7
_FIRST_HORIZON, _STEPS_PER_HORIZON = 20, 200
"""A new policy looks this many steps ahead, and one step further for each so many that are played."""
_MIN_ADVANTAGE_SCALE = 1e-5
_TEMPERATURE, _OUTPUT_DECAY, _NOISE_STD = 0.25, 0.12, 0.3
"""Three ways to keep a new policy exploring, since Q can compare only the actions that games go on trying."""
_EXPLORATION_STEPS = 20_000
"""All three shrink by the square root of 1 + trained steps / this."""
_NOISE_GAIN = 4.0
"""Adam moves every weight at one pace, and `log_std` is a single weight where a mean has thousands."""


def replay_update(
    learner: Learner,
    rollout: RolloutBatch,
    steps_before: int,
    demonstrations: RolloutBatch | None = None,
    imitation_weight: float = 0.0,
) -> TrainResult:
    """Makes one pass over a batch of stored play. The arguments are those of `update`."""
    settings, train, rllib, module = learner.settings, learner.settings.train, learner.rllib, learner.module
    actor, critic, state = module.actor, module.action_critic, module.replay
    assert critic is not None
    learner.reseed(int(state.steps), steps_before)
    steps = int(rollout.is_step.sum())

    # 1. An actor that has learned by other means knows more than Q, and stands still until Q has caught up.
    lr, entropy_weight = (
        0.0 if state.warm_up > 0 else train.lr.at(steps_before),
        train.entropy.at(steps_before),
    )
    rllib.set_learning_rate("actor", lr)
    rllib.set_learning_rate(ACTION_CRITIC, settings.replay.critic_lr)
    rllib.set_entropy_weight(entropy_weight)

    # 2. Run the actor and Q over the batch, and draw new actions.
    old = forward_pass(rollout, actor, module.coefficients, settings.model.memory_steps)
    if not _is_finite(old).all():  # A draw from NaN would be an index out of range, which crashes a GPU.
        raise DivergedError("the model gave numbers that are not finite for a stored step")
    policy = actor.distributions.from_logits(old.outputs[:, None])
    draws = policy.sample(_DRAWS)
    taken, advantages = critic.advantages(old.values, rollout.actions[:, None], draws)
    scale = _advantage_scale(advantages, taken, rollout.is_step)

    # 3. Estimate returns, and fit Q's output scale to them.
    values = old.values[:, 0]
    limit = module.recent_rewards.limits().max_reward if train.normalise_returns else math.inf
    rewards = rollout.rewards.double().clamp(-limit, limit)
    gamma = train.gamma if state.has_learned_otherwise else min(train.gamma, longest_discount(steps_before))
    returns = lambda_returns(rollout, rewards, critic.in_reward_units(values), gamma)
    predicted = critic.in_reward_units(values + taken[:, 0])
    fit = explained_variance(returns[rollout.is_step], predicted[rollout.is_step])
    critic.rescale(returns[rollout.is_step])
    batch = _batch(rollout, old, draws, policy.logp(draws), advantages / scale, critic.standardised(returns))
    minibatch_steps = min(train.minibatch_size, _MAX_MINIBATCH_STEPS)
    minibatch_rows = minibatches.rows_for(batch, minibatch_steps // learner.world_size)
    if learner.world_size > 1:
        batch = minibatches.shard(batch, learner.rank, learner.world_size)
        learner.reseed(int(state.steps), steps_before, learner.rank)

    exploration, log_std = (1 + steps_before / _EXPLORATION_STEPS) ** -0.5, actor.network.log_std
    old_log_std = None if log_std is None else log_std.detach().clone()
    cloning = None
    if demonstrations is not None and imitation_weight:
        cloning = BehaviourCloning(demonstrations, actor, settings.model.memory_steps)

    # 4. Take one gradient step on each minibatch.
    norms = []
    for minibatch in minibatches.epochs(batch, minibatch_rows, 1):
        loss, outputs = rllib.replay_loss(minibatches.with_observations(minibatch, rollout))
        loss = loss + _regulariser(outputs, actor.distributions, critic, exploration)
        if cloning is not None:
            loss = loss + imitation_weight * cloning.loss()
        norms.append(torch.stack(rllib.step(loss, ("actor", ACTION_CRITIC), train.grad_clip)))
    if old_log_std is not None:
        _finish_noise_step(actor.network, old_log_std, exploration * _NOISE_STD)
    learner.sync_target_network()
    state.count_replayed(steps)

    metrics = rllib.last_losses() | {"lr": lr, "value_lr": settings.replay.critic_lr}
    metrics |= dict(zip(("grad_norm", "value_grad_norm"), torch.stack(norms).mean(0).tolist(), strict=True))
    metrics["entropy_weight"] = entropy_weight + exploration * _temperature(actor.distributions)
    metrics["explained_variance"] = fit
    if cloning is not None:
        metrics |= {"imitation_loss": cloning.last_loss, "imitation_weight": imitation_weight}
    learner.require_finite(metrics)
    return TrainResult(metrics, old.rows)


def observe_new_play(learner: Learner, rollout: RolloutBatch) -> dict[str, float]:
    """Brings the normalisers up to date with steps that no update has seen yet. Returns metrics."""
    module, settings = learner.module, learner.settings
    share = min(int(rollout.is_step.sum()) / settings.train.batch_size, 1)
    _, metrics = normalisation.add_rollout(module, rollout, settings.train, share)
    if move := normalisation.plan_move(module):
        predict = partial(forward_pass, rollout, module.actor, None, settings.model.memory_steps)
        normalisation.move_within_kl(move, predict(), predict, rollout, module.actor, settings.train)
    return metrics


def finite_fragments(learner: Learner, rollout: RolloutBatch) -> list[Fragment]:
    """Returns the fragments for all of whose observations the actor and Q give finite numbers."""
    module = learner.module
    predictions = forward_pass(
        rollout, module.actor, module.coefficients, learner.settings.model.memory_steps
    )
    slots = _is_finite(predictions).cpu().split([each.steps + 1 for each in rollout.fragments])
    return [each for each, is_finite in zip(rollout.fragments, slots, strict=True) if is_finite.all()]


def _is_finite(predictions: Predictions) -> Tensor:
    return predictions.outputs.isfinite().all(1) & predictions.values.isfinite().all(1)


def lambda_returns(rollout: RolloutBatch, rewards: Tensor, state_values: Tensor, gamma: float) -> Tensor:
    """Peng's Q(lambda), as [slots]:  G_t = r_t + gamma ((1 - lambda) V_t+1 + lambda G_t+1).

    A fragment's final slot has G = V, unless the episode terminated.
    The later actions get no importance weights. Kozuno et al. (2021) explain why that learns faster.
    """
    discounts = gamma * (rollout.is_step & ~rollout.terminated).double()
    terms = rewards + discounts * (1 - _LAMBDA) * state_values.roll(-1)
    return discounted_sums(terms.where(rollout.is_step, state_values), _LAMBDA * discounts)


def longest_discount(steps: int) -> float:
    """Returns the highest discount for a policy that has been trained on this many steps.

    The less play there is, the more a distant reward's estimate is noise (Jiang et al. 2015).
    """
    return 1 - 1 / (_FIRST_HORIZON + steps / _STEPS_PER_HORIZON)


def _advantage_scale(of_draws: Tensor, of_taken: Tensor, is_step: Tensor) -> float:
    """Returns the deviation of the advantages, in which drawn and stored actions count equally.

    The draws of a policy that is nearly sure hardly differ, so a scale from them alone would shrink to
    nothing, and no entropy bonus could hold against the advantages.
    """
    variance = sum(each[is_step].square().mean() for each in (of_draws, of_taken)) / 2
    return max(math.sqrt(variance), _MIN_ADVANTAGE_SCALE)


def _batch(
    rollout: RolloutBatch,
    old: Predictions,
    draws: Tensor,
    log_probs: Tensor,
    advantages: Tensor,
    targets: Tensor,
) -> Batch:
    """Builds the loss's inputs. `draws`, their `log_probs` and `advantages` are [slots, draws, ...]."""
    columns = {
        Columns.ACTIONS: draws,
        Columns.ACTION_LOGP: log_probs,
        Columns.ADVANTAGES: advantages,
        Columns.VALUE_TARGETS: targets[:, None],
        TAKEN_ACTIONS: rollout.actions[:, None],
    }
    if rollout.action_masks is not None:
        columns[ACTION_MASK] = rollout.action_masks
    return minibatches.shuffled(columns, old.rows, rollout.is_step)


@torch.no_grad()
def _finish_noise_step(network: Network, old_log_std: Tensor, min_std: float) -> None:
    """Lengthens the step that a round has given `log_std`, and keeps it from falling below `min_std`."""
    assert network.log_std is not None
    network.log_std.copy_(old_log_std.lerp(network.log_std, _NOISE_GAIN))
    network.clamp_log_std(old_log_std.clamp(max=math.log(min_std)))


def _temperature(distributions: DistributionFactory) -> float:
    """Returns the weight of the choices' entropy. The branches share the advantages' variance."""
    return _TEMPERATURE / math.sqrt(distributions.branches) if distributions.branches else 0.0


def _regulariser(
    outputs: Tensor, distributions: DistributionFactory, critic: ActionCritic, exploration: float
) -> Tensor:
    """Keeps the policy undecided wherever Q is, and its means within the bounds, where Q has a slope.

    An entropy bonus alone is not enough. Like the advantages, it has no gradient once a choice is certain. So
    logits and means also decay towards 0, except for masked choices and numbers that have no natural size.
    """
    logits, means, _ = outputs.split([distributions.choices, *2 * [distributions.numbers]], dim=-1)
    decaying = [logits.where(logits > MIN_LOGIT, 0), means.where(critic.is_bounded, 0)]
    decided = _OUTPUT_DECAY * torch.cat(decaying, dim=-1).square().mean()
    if distributions.branches:
        decided = decided - _temperature(distributions) * distributions.of_choices(logits).entropy().mean()
    beyond_bounds = (means - means.clamp(critic.low, critic.high)).square().sum(-1).mean()
    loss: Tensor = exploration * decided + beyond_bounds
    return loss
