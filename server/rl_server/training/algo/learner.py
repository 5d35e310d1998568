"""One policy's learner: fragments in, a better actor out."""

import uuid
from collections.abc import Mapping

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME, NUM_ENV_STEPS_TRAINED_LIFETIME
from torch import Tensor

from rl_server.config.settings import Settings
from rl_server.training.algo import update
from rl_server.training.algo.forward_pass import survey
from rl_server.training.algo.imitation import Imitation
from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.bodies import Factory, ModelError
from rl_server.training.rllib.learners import build_learner
from rl_server.training.rllib.module import ActorCriticModule
from rl_shared.spaces.layout import Spaces

_REPORTED = ("policy_loss", "vf_loss", "entropy")
_OPTIMISERS = ("actor", "critic")


class Learner:
    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        factory: Factory | None,
        device: torch.device,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """With several `ranks`, each must be given the same calls, and trains on its share of each batch."""
        self.spaces, self.settings, self.factory, self.seed = spaces, settings, factory, seed
        self.id = uuid.uuid4()
        self._rank, self._ranks = rank, ranks
        self.rllib = build_learner(spaces, settings, factory, device, seed, ranks)
        self.module: ActorCriticModule = self.rllib.module[DEFAULT_MODULE_ID].unwrapped()
        self.rows: Rows | None = None
        """Of the last batch, each with the memory that it began from."""

    @property
    def device(self) -> torch.device:
        """Where the parameters really are."""
        return next(self.module.actor.parameters()).device

    def start_from(self, weights: dict[str, Tensor]) -> None:
        self.module.actor.set_weights(weights)
        self._align_target()

    def warm_start(self, demonstrations: RolloutBatch, new_steps: int) -> dict[str, float]:
        """Trains the actor on demonstrations alone."""
        self._reseed(new_steps)
        self.module.observe(demonstrations)
        imitation = Imitation(demonstrations, self.module.actor, self.settings.model.memory_steps)
        imitation.warm_start(new_steps, self.settings.imitation, self.settings.train.grad_clip)
        self._align_target()
        self.rows = survey(demonstrations, self.module.actor, None, self.settings.model.memory_steps).rows
        return self._checked({"imitation_loss": imitation.last_loss})

    def update(
        self,
        slots: RolloutBatch,
        steps_before: int,
        demonstrations: RolloutBatch | None = None,
        imitation_weight: float = 0.0,
    ) -> dict[str, float]:
        """Trains on one batch, and returns its losses and rates."""
        train, module, rllib = self.settings.train, self.module, self.rllib
        steps_after = steps_before + int(slots.is_step.sum())
        self._reseed(steps_after)
        rates = {name: getattr(train, name).at(steps_before) for name in ("lr", "value_lr", "entropy")}
        rllib.set_rates(**rates)
        module.observe(slots)
        batch = self._batch(slots)
        if self._ranks > 1:
            batch = update.share(batch, self._rank, self._ranks)
            self._reseed(steps_after + self._rank + 1)
        # RLlib cannot cut inside a row.
        smallest = batch[Columns.OBS].shape[1] + 1 if Columns.SEQ_LENS in batch else 1

        imitation = None
        if demonstrations is not None and imitation_weight:
            taught = imitation = Imitation(demonstrations, module.actor, self.settings.model.memory_steps)
            rllib.extra_loss = lambda: imitation_weight * taught.loss()
        module.slots = slots
        try:
            results = rllib.update(
                batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch)),
                # Without these, APPO's target network never moves.
                timesteps=dict.fromkeys(
                    (NUM_ENV_STEPS_TRAINED_LIFETIME, NUM_ENV_STEPS_SAMPLED_LIFETIME), steps_after
                ),
                num_epochs=train.epochs,
                minibatch_size=min(max(train.minibatch_size // self._ranks, smallest), len(batch)),
                shuffle_batch_per_epoch=True,
            )
        finally:
            module.slots = rllib.extra_loss = None
        # RLlib skips this when the count of steps has gone back, as it does after an update is undone.
        self._align_target()
        figures = {name: float(results[DEFAULT_MODULE_ID][name].peek()) for name in _REPORTED}
        figures |= {"lr": rates["lr"], "value_lr": rates["value_lr"], "entropy_weight": rates["entropy"]}
        figures["max_kl_reached"] = int(rllib.max_kl_reached)
        if imitation is not None:
            figures |= {"imitation_loss": imitation.last_loss, "imitation_weight": imitation_weight}
        return self._checked(figures)

    def _batch(self, slots: RolloutBatch) -> SampleBatch:
        settings, train, critic = self.settings, self.settings.train, self.module.critic
        row_steps = settings.model.memory_steps if settings.algo == "ppo" else train.vtrace_steps
        found = survey(slots, self.module.actor, critic, row_steps)
        self.rows = found.rows
        returns = update.lambda_returns(slots, found.values, train.gamma, train.gae_lambda)
        if train.normalise_returns:
            critic.rescale(returns[slots.is_step])
        if settings.algo == "ppo":
            return update.ppo_batch(slots, found, critic, returns)
        return update.appo_batch(slots, found, critic, returns, train.gamma, train.gae_lambda)

    def _reseed(self, steps: int) -> None:
        # RLlib shuffles with numpy's global generator.
        np.random.seed([self.seed, steps % 2**32])
        torch.manual_seed(np.random.randint(2**31))

    def _align_target(self) -> None:
        if self.settings.algo == "appo":
            self.module.target.load_state_dict(self.module.actor.network.state_dict())

    def _checked(self, figures: dict[str, float]) -> dict[str, float]:
        finite = all(parameter.isfinite().all() for parameter in self.module.parameters())
        if not (finite and np.isfinite(list(figures.values())).all()):
            raise DivergedError("the update produced numbers that are not finite")
        return figures

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of all that an update changes, as named arrays.

        RLlib's `set_state` cannot undo an update: it ignores older weights, and accepts wrong names.
        """
        state = {f"module.{name}": tensor for name, tensor in self.module.state_dict().items()}
        for prefix, optimiser, parameter in self._optimised():
            state |= {prefix + key: tensor for key, tensor in optimiser.state[parameter].items()}
        return {name: tensor.clone() for name, tensor in state.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v.clone() for k, v in snapshot.items() if k.startswith(prefix)}

        held = under("module.")
        require_same_shapes(held, self.module.state_dict())
        self.module.load_state_dict(held)
        for prefix, optimiser, parameter in self._optimised():
            optimiser.state[parameter] = {k: v.to(parameter.device) for k, v in under(prefix).items()}

    def _optimised(self) -> list[tuple[str, torch.optim.Optimizer, Tensor]]:
        return [
            (f"adam.{network}.{name}.", self.rllib.get_optimizer(optimizer_name=network), parameter)
            for network in _OPTIMISERS
            for name, parameter in getattr(self.module, network).named_parameters()
        ]


def require_same_shapes(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    for name in sorted({*stored, *own}):
        there, here = (tuple(each[name].shape) if name in each else "absent" for each in (stored, own))
        if there != here:
            raise ModelError(f"{name} is {there} there, but {here} here")
