"""One policy's learner: fragments in, a better actor out."""

from collections.abc import Mapping

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME, NUM_ENV_STEPS_TRAINED_LIFETIME
from torch import Tensor

from rl_server.learning import batches
from rl_server.learning.learners import build_learner_group
from rl_server.learning.module import ActorCritic
from rl_server.settings import Settings
from rl_shared.errors import Error
from rl_shared.spaces import Spaces

_REPORTED = ("policy_loss", "vf_loss", "entropy")
_OPTIMISERS = ("actor", "critic")


class DivergedError(Error):
    """An update left numbers that are not finite."""


class Learner:
    def __init__(self, spaces: Spaces, settings: Settings, device: torch.device, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._group = build_learner_group(spaces, settings, device, seed)
        (result,) = self._group.foreach_learner(lambda learner: learner)
        self.rllib = result.get()
        self.module: ActorCritic = self.rllib.module[DEFAULT_MODULE_ID]

    @property
    def device(self) -> torch.device:
        """Where the parameters really are."""
        return next(self.module.actor.parameters()).device

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        self.module.actor.load_state_dict(weights)
        if self._settings.algo == "appo":
            self.module.target.load_state_dict(self.module.actor.head.state_dict())

    def update(self, slots: batches.Slots, steps_trained: int) -> dict[str, float]:
        """Trains on one batch and returns its losses. `steps_trained` includes this batch."""
        train, module = self._settings.train, self.module
        # RLlib shuffles with numpy's global generator.
        np.random.seed([self._seed, steps_trained % 2**32])
        torch.manual_seed(np.random.randint(2**31))

        real = slots[Columns.LOSS_MASK]
        module.observe(slots[Columns.OBS][real])
        returns, values = batches.estimate_returns(slots, module, train.gamma, train.gae_lambda)
        module.critic.rescale(returns[real])
        if self._settings.algo == "ppo":
            batch = batches.ppo_batch(slots, module, returns, values)
            smallest = 1
        else:
            batch = batches.appo_batch(
                slots, module.critic, returns - values, train.gamma, train.vtrace_steps
            )
            smallest = batch[Columns.LOSS_MASK].shape[1]  # RLlib cannot cut inside a row.

        (results,) = self._group.update(
            batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch)),
            # APPO's target network reads the first of these, and schedules read the second.
            timesteps=dict.fromkeys(
                (NUM_ENV_STEPS_TRAINED_LIFETIME, NUM_ENV_STEPS_SAMPLED_LIFETIME), steps_trained
            ),
            num_epochs=train.epochs,
            minibatch_size=min(max(train.minibatch_size, smallest), len(batch)),
            shuffle_batch_per_epoch=True,
        )
        losses = {name: float(results[DEFAULT_MODULE_ID][name].peek()) for name in _REPORTED}
        finite = all(tensor.isfinite().all() for tensor in module.state_dict().values())
        if not (finite and np.isfinite(list(losses.values())).all()):
            raise DivergedError("the update produced numbers that are not finite")
        return losses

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

        self.module.load_state_dict(under("module."))
        for prefix, optimiser, parameter in self._optimised():
            optimiser.state[parameter] = under(prefix)

    def _optimised(self) -> list[tuple[str, torch.optim.Optimizer, Tensor]]:
        return [
            (f"adam.{network}.{name}.", self.rllib.get_optimizer(optimizer_name=network), parameter)
            for network in _OPTIMISERS
            for name, parameter in getattr(self.module, network).named_parameters()
        ]
