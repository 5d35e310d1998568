"""The state that an update changes: the networks, their optimisers and the normalisers' statistics."""

import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_server.config.settings import Settings
from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.custom import Factory
from rl_server.training.rllib.learners import build_rllib_learner
from rl_shared.spaces.layout import Spaces

_REPLAY_PREFIXES, _ACTION_CRITIC_KEY = ("action_critic.", "replay."), "action_critic.std"


class TrainResult(NamedTuple):
    """What an update or a warm start returns to the trainer, on the training thread."""

    metrics: dict[str, float]
    rows: Rows
    """The steps that it trained on, with their memories. The encoder samples its states from them."""


class Learner:
    """One policy's networks and optimisers, which `update.py` trains. The training thread owns it.

    In data-parallel training each of `world_size` processes has one, and `rank` is this process's number.
    """

    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        factory: Factory | None,
        device: torch.device,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.spaces, self.settings, self.factory, self.seed = spaces, settings, factory, seed
        self.rank, self.world_size = rank, world_size
        self.id = uuid.uuid4()
        self.rllib = build_rllib_learner(spaces, settings, factory, device, seed, world_size)
        self.module = self.rllib.actor_critic

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return self.module.actor.device

    def set_actor_weights(self, weights: dict[str, Tensor]) -> None:
        self.module.actor.set_weights(weights)
        self.sync_target_network()

    def sync_target_network(self) -> None:
        if self.settings.algo == "appo":
            self.module.target.load_state_dict(self.module.actor.network.state_dict())

    def reseed(self, *counts: int) -> None:
        """Seeds numpy and torch from counts of steps, so that an update is the same after a restart."""
        np.random.seed([self.seed, *(count % 2**32 for count in counts)])
        torch.manual_seed(np.random.randint(2**31))

    def require_finite(self, metrics: Mapping[str, float]) -> None:
        """Raises `DivergedError` if a parameter or one of these metrics is NaN or infinite."""
        finite = all(parameter.isfinite().all() for parameter in self.module.parameters())
        if not (finite and np.isfinite(list(metrics.values())).all()):
            raise DivergedError("the update produced numbers that are not finite")

    def snapshot(self) -> dict[str, Tensor]:
        """Returns a copy of the state, for a checkpoint or for undoing an update.

        RLlib's `set_state` cannot undo one: it skips weights older than its own, and ignores unknown keys.
        """
        state = {f"module.{name}": tensor for name, tensor in self.module.state_dict().items()}
        for prefix, optimiser, parameter in self._optimised_parameters():
            state |= {prefix + key: tensor for key, tensor in optimiser.state[parameter].items()}
        return {name: tensor.clone() for name, tensor in state.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Loads a snapshot in place, because it may have to undo an update that ran out of memory."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in snapshot.items() if k.startswith(prefix)}

        own_state = self.module.state_dict()
        module_state = _with_own_replay(_migrated(under("module."), own_state), own_state)
        require_same_shapes(module_state, own_state)
        self.module.load_state_dict(module_state)
        for prefix, optimiser, parameter in self._optimised_parameters():
            own = optimiser.state[parameter]
            optimiser.state[parameter] = {
                key: own[key].copy_(stored) if key in own else stored.to(parameter.device, copy=True)
                for key, stored in under(prefix).items()
            }

    def _optimised_parameters(self) -> list[tuple[str, torch.optim.Optimizer, Tensor]]:
        """Lists each parameter with its optimiser and the prefix of its optimiser state in a snapshot."""
        return [
            (f"adam.{network}.{name}.", self.rllib.get_optimizer(optimizer_name=network), parameter)
            for network in self.rllib.networks
            for name, parameter in self.module.trained_by(network).items()
        ]


Algorithm = Callable[[Learner, RolloutBatch, int, RolloutBatch | None, float], TrainResult]
"""`update` or `replay_update`, which take the same arguments."""


def _migrated(stored: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Brings the module's state from checkpoint format 1 up to date. A later format is returned as it is.

    Format 1 has no sample of recent values, and one count for all the features of a normaliser.
    """
    if "recent_rewards.bounds" in stored:
        return stored
    counts = {
        name: count.expand_as(stored[name.removesuffix("count") + "mean"])
        for name, count in stored.items()
        if name.startswith("observed.") and name.endswith(".count")
    }
    return stored | counts | {name: tensor for name, tensor in own.items() if name.startswith("recent_")}


def _with_own_replay(stored: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """If `train.replay` has been turned on or off since, what belongs to replay begins anew."""
    if (_ACTION_CRITIC_KEY in stored) == (_ACTION_CRITIC_KEY in own) and "replay.steps" in stored:
        return stored
    others = {name: tensor for name, tensor in stored.items() if not name.startswith(_REPLAY_PREFIXES)}
    return others | {name: tensor for name, tensor in own.items() if name.startswith(_REPLAY_PREFIXES)}


def require_same_shapes(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Raises `ModelError` for the first tensor that is absent on one side or has another shape there."""
    # The action critic's shapes follow from the others', so a difference there would hide the cause.
    for name in sorted({*stored, *own}, key=lambda name: (name.startswith("action_"), name)):
        there, here = (tuple(each[name].shape) if name in each else "absent" for each in (stored, own))
        if there != here:
            raise ModelError(f"{name} is {there} there, but {here} here")
