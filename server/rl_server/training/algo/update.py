"""One PPO or APPO update, from top to bottom.

Games play on while the learner trains, so an update involves three policies:

    behaviour policy   mu       the replica that chose the action on a client, perhaps a version ago
    proximal policy    pi_old   the learner's policy as the update begins
    current policy     pi       the learner's policy as it is being optimised

Both algorithms minimise  -min(r A, clip(r, 1 - clip, 1 + clip) A) + value loss - entropy weight * entropy,
and RLlib computes that loss. They differ in the ratio r and the advantage A, as `_ppo_batch` and
`_appo_batch` describe.
"""

from functools import partial

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets
from torch import Tensor

from rl_server.config.settings import TrainSettings
from rl_server.training.algo import minibatches, normalisation, vtrace
from rl_server.training.algo.forward_pass import Predictions, forward_pass
from rl_server.training.algo.imitation import BehaviourCloning
from rl_server.training.algo.learner import Learner, TrainResult
from rl_server.training.algo.minibatches import SLOT, Batch
from rl_server.training.algo.returns import explained_variance
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.algo.trust_region import TrustRegion, straight_line
from rl_server.training.model.actor_critic import Critic
from rl_server.training.rllib.learners import MAX_IMPORTANCE_WEIGHT, ZERO_WEIGHT_LOG_PROB
from rl_server.training.rllib.module import ACTION_MASK

_MIN_IMPORTANCE_WEIGHT = 1e-6
_DIAGNOSTICS = "grad_norm", "value_grad_norm", "clip_fraction"
"""The metrics that are means over all minibatches."""


def update(
    learner: Learner,
    rollout: RolloutBatch,
    steps_before: int,
    demonstrations: RolloutBatch | None = None,
    imitation_weight: float = 0.0,
    late_steps: int = 0,
    is_self_play: bool = False,
) -> TrainResult:
    """Trains on one batch of play. `steps_before` is how many steps the policy has been trained on so far.

    `late_steps` of the batch came too late for an earlier one. They add no gradient steps, only fewer epochs,
    so a learner that is behind catches up.
    """
    settings, train, rllib = learner.settings, learner.settings.train, learner.rllib
    actor, critic = learner.module.actor, learner.module.critic
    if is_self_play:
        train = train.in_self_play(branches=actor.distributions.branches, numbers=actor.distributions.numbers)
    steps = int(rollout.is_step.sum())
    steps_after, epochs = steps_before + steps, max(train.epochs * (1 - late_steps / steps), 1)
    learner.reseed(steps_after)

    # 1. Follow the schedules of the learning rates and the entropy bonus.
    lr, value_lr, entropy_weight = (
        each.at(steps_before) for each in (train.lr, train.value_lr, train.entropy)
    )
    rllib.set_learning_rate("actor", lr)
    rllib.set_learning_rate("critic", value_lr)
    rllib.set_entropy_weight(entropy_weight)

    # 2. Update the running statistics, and keep outliers out of them.
    rewards, metrics = normalisation.add_rollout(learner.module, rollout, train)

    # 3. Run the actor and the critic over the rollout, for log pi_old(a | s) and V(s).
    row_steps = settings.model.memory_steps if settings.algo == "ppo" else train.vtrace_steps
    predict = partial(forward_pass, rollout, actor, row_steps=row_steps)
    evaluate = partial(predict, learner.module.state_values)
    old = evaluate()
    region = TrustRegion(old, rollout, actor.distributions)
    if move := normalisation.plan_move(learner.module):
        old = normalisation.move_within_kl(move, old, evaluate, rollout, actor, train)

    # 4. Estimate returns with GAE, and fit the critic's output scale to them (PopArt).
    returns = _lambda_returns(rollout, rewards, old.values, train)
    if train.normalise_returns:
        critic.rescale(returns[rollout.is_step])

    # 5. Build the loss's inputs, correcting for the lag between mu and pi_old.
    if settings.algo == "ppo":
        batch = _ppo_batch(rollout, old, returns, critic)
    else:
        batch = _appo_batch(rollout, old, rewards, critic, train)
    minibatch_rows = minibatches.rows_for(batch, train.minibatch_size // learner.world_size)
    if learner.world_size > 1:
        batch = minibatches.shard(batch, learner.rank, learner.world_size)
        learner.reseed(steps_after + learner.rank + 1)

    cloning = None
    if demonstrations is not None and imitation_weight:
        cloning = BehaviourCloning(demonstrations, actor, settings.model.memory_steps)

    # 6. Optimise for some epochs of minibatch gradient descent.
    weights_before = [parameter.detach().clone() for parameter in actor.parameters()]
    stopped_early, diagnostics = False, []
    for minibatch in minibatches.epochs(batch, minibatch_rows, epochs):
        slots = minibatch[SLOT]
        loss, outputs = rllib.loss(minibatches.with_observations(minibatch, rollout))
        if cloning is not None:
            loss = loss + imitation_weight * cloning.loss()
        if (is_step := minibatch.get(Columns.LOSS_MASK)) is not None:
            slots, outputs = slots[is_step], outputs[is_step]

        # Early stopping, for the actor alone. All learner processes must stop it at the same minibatch.
        policy = actor.distributions.from_logits(outputs)
        if _mean_over_learners(region.kl(policy, slots), learner.world_size) > train.max_kl:
            stopped_early = True
            rllib.set_learning_rate("actor", 0.0)

        norms = rllib.step(loss, ("actor", "critic"), train.grad_clip)
        actor.network.clamp_log_std()

        log_probs = policy.logp(rollout.actions[slots])
        clipped = (log_probs - old.log_probs[slots]).expm1().abs() > train.clip
        diagnostics.append(torch.stack([*norms, clipped.float().mean()]))

    # 7. Early stopping sees a step only after it is taken, so go back along the update until it is in bounds.
    update_so_far = straight_line(weights_before, list(actor.parameters()))
    _, cut_short = region.line_search(update_so_far, partial(predict, None), train.max_kl)

    # 8. APPO's target network is the next update's proximal policy.
    learner.sync_target_network()
    learner.module.replay.count_learned_otherwise(steps)

    metrics |= rllib.last_losses() | {"lr": lr, "value_lr": value_lr, "entropy_weight": entropy_weight}
    metrics |= dict(zip(_DIAGNOSTICS, torch.stack(diagnostics).mean(0).tolist(), strict=True))
    metrics["explained_variance"] = explained_variance(returns[rollout.is_step], old.values[rollout.is_step])
    metrics["max_kl_reached"] = int(stopped_early or cut_short)
    if cloning is not None:
        metrics |= {"imitation_loss": cloning.last_loss, "imitation_weight": imitation_weight}
    learner.require_finite(metrics)
    return TrainResult(metrics, old.rows)


def _lambda_returns(rollout: RolloutBatch, rewards: Tensor, values: Tensor, train: TrainSettings) -> Tensor:
    """Returns V(s) plus the generalised advantage estimate (GAE): [slots], in the game's reward units.

    A terminated episode is worth 0 after its end. Any other fragment bootstraps from its last observation.
    """
    columns = values, rewards, rollout.terminated, rollout.truncated
    arrays = (column.double().cpu().numpy() for column in columns)
    return torch.from_numpy(compute_value_targets(*arrays, train.gamma, train.gae_lambda)).to(values)


def _ppo_batch(rollout: RolloutBatch, old: Predictions, returns: Tensor, critic: Critic) -> Batch:
    """Decoupled PPO:  r = pi / pi_old,  A = min(pi_old / mu, 2) * the normalised GAE advantage.

    Plain PPO would clip around mu, which pulls the learner back towards a lagging client. Here the clip is
    around pi_old, and the importance weight pi_old / mu corrects for the lag.
    """
    importance = (old.log_probs - rollout.log_probs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    columns = _common_columns(rollout) | {
        # A step whose weight is as good as 0 may have a ratio that overflows, and 0 * inf is NaN.
        Columns.ACTION_LOGP: old.log_probs.where(importance > _MIN_IMPORTANCE_WEIGHT, ZERO_WEIGHT_LOG_PROB),
        Columns.ADVANTAGES: _normalised(returns - old.values, rollout, critic) * importance,
        Columns.VALUE_TARGETS: critic.standardised(returns),
        # RLlib requires this column, but reads it only for its KL penalty, which is off.
        Columns.ACTION_DIST_INPUTS: torch.zeros_like(old.log_probs),
    }
    return minibatches.shuffled(columns, old.rows, rollout.is_step)


def _appo_batch(
    rollout: RolloutBatch, old: Predictions, rewards: Tensor, critic: Critic, train: TrainSettings
) -> Batch:
    """APPO:  r = min(mu / pi_old, 2) * pi / mu,  A = min(pi_old / mu, 2) * the normalised V-trace advantage.

    RLlib's loss is given each advantage as the reward of a step that ends its episode, in a state of value 0.
    Its own V-trace then only multiplies that by the importance weight.
    """
    advantages, targets = vtrace.estimate(rollout, old, rewards, train)
    columns = _common_columns(rollout) | {
        # This floor leaves the loss as it is, and keeps pi / mu from overflowing.
        Columns.ACTION_LOGP: rollout.log_probs.maximum(old.log_probs - 1),
        Columns.REWARDS: _normalised(advantages, rollout, critic),
        Columns.TERMINATEDS: torch.ones_like(rollout.terminated),
        Columns.VALUE_TARGETS: critic.standardised(targets),
    }
    return minibatches.shuffled_rows(columns, old.rows)


def _normalised(advantages: Tensor, rollout: RolloutBatch, critic: Critic) -> Tensor:
    advantages = advantages / critic.returns.std
    of_steps = advantages[rollout.is_step]
    return ((advantages - of_steps.mean()) / max(float(of_steps.std(correction=0)), 1e-4)).float()


def _common_columns(rollout: RolloutBatch) -> Batch:
    columns = {Columns.ACTIONS: rollout.actions}
    return columns if rollout.action_masks is None else columns | {ACTION_MASK: rollout.action_masks}


def _mean_over_learners(value: Tensor, world_size: int) -> float:
    if world_size > 1:
        torch.distributed.all_reduce(value.div_(world_size))
    return float(value)
