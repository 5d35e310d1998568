"""The actor and the critic as one RLModule, which is the form that RLlib's learners need.

RLlib's own model catalog is not used: it fails on many common spaces, and its modules export badly to ONNX.
"""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import (
    TARGET_NETWORK_ACTION_DIST_INPUTS,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rl_server.training.model.action_critic import ActionCritic
from rl_server.training.model.actor_critic import Actor, ActorOutput, Critic, Steps, padded
from rl_server.training.model.distribution import DistributionFactory
from rl_server.training.model.outliers import RecentObservations, RecentRewards
from rl_server.training.model.preprocessor import Normaliser, Preprocessed, Preprocessor
from rl_server.training.model.replay_state import ReplayState
from rl_server.training.model.running_mean_std import RunningMeanStd

PRESENT, MEMORY = "present", "memory"
"""In a batch of rows, the columns for the fields of `Steps` with these names."""
ACTION_MASK = "action_mask"
"""An optional column that is true for the legal choices."""
TAKEN_ACTIONS = "taken_actions"
"""Only a batch of replay has this column. It trains the action critic, and `Columns.ACTIONS` the actor."""

_MIN_INHERITED_SAMPLES = 1000


class ActorCriticModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    """The actor, the critics, the observations' statistics and APPO's target. The training thread owns it.

    A batch's observations are packed as [n, width], without padding. Its other columns may be [rows, T].
    """

    def setup(self) -> None:
        networks: tuple[Actor, Critic] = self.model_config["make_networks"]()
        self.actor, self.critic = networks
        sizes = [normaliser.mean.numel() for each in self._preprocessors() for normaliser in each.normalisers]
        self.observed = nn.ModuleList(RunningMeanStd((size,)) for size in sizes)
        """The running statistics behind each normaliser."""
        self.recent_observations = nn.ModuleList(RecentObservations(size) for size in sizes)
        self.recent_rewards = RecentRewards()
        self.action_critic: ActionCritic | None = self.model_config["make_action_critic"](*networks)
        """It is None if `train.replay` is off."""
        self.replay = ReplayState()

    def inherit(self, weights: dict[str, Tensor], steps: int) -> None:
        """Loads an actor that was trained on `steps` steps, in another run or earlier in this one.

        Running statistics that are still empty are rebuilt from its normalisers, so that the first new batch
        does not replace what those had learned.
        """
        unfitted = [torch.cat([each.mean, each.log_std]) for each, _ in self.normalisers()]
        self.actor.set_weights(weights)
        if not self.replay.steps:
            self.replay.count_learned_otherwise(max(steps, _MIN_INHERITED_SAMPLES))
        for (normaliser, statistics), before in zip(self.normalisers(), unfitted, strict=True):
            if not (statistics.count.any() or torch.cat([normaliser.mean, normaliser.log_std]).equal(before)):
                statistics.count.fill_(max(steps, _MIN_INHERITED_SAMPLES))
                statistics.mean.copy_(normaliser.mean.flatten())
                statistics.variance.copy_(torch.exp(2 * normaliser.log_std.double()).flatten())

    def normalisers(self) -> list[tuple[Normaliser, Any]]:
        """Lists the actor's normalisers and then the critic's, each with its `RunningMeanStd`."""
        normalisers = [normaliser for each in self._preprocessors() for normaliser in each.normalisers]
        return list(zip(normalisers, self.observed, strict=True))

    def normaliser_samples(self, observations: Tensor) -> list[Tensor]:
        """Returns each normaliser's input for `observations` [n, width], as [samples, features]."""
        return [samples for each in self._preprocessors() for samples in each.samples(observations)]

    def may_have_outliers(self) -> list[bool]:
        """For each normaliser, whether it follows values that can be far from the others."""
        return [may for each in self._preprocessors() for may in each.may_have_outliers]

    def trained_by(self, network: str) -> dict[str, nn.Parameter]:
        """Returns the parameters that the optimiser of this network trains. Shared ones are the actor's."""
        shared = {*self.actor.parameters()} if network == "critic" else set()
        return {name: each for name, each in getattr(self, network).named_parameters() if each not in shared}

    def state_values(self, inputs: Preprocessed, output: ActorOutput) -> Tensor:
        """Returns the critic's values [n], in the game's reward units."""
        return self.critic.in_reward_units(self.critic(inputs, output.memory_outputs))

    def coefficients(self, inputs: Preprocessed, output: ActorOutput) -> Tensor:
        """Returns the action critic's coefficients [n, size]."""
        assert self.action_critic is not None
        coefficients: Tensor = self.action_critic(inputs, self.critic.own_inputs(inputs), output)
        return coefficients

    def _preprocessors(self) -> tuple[Preprocessor, Preprocessor]:
        return self.actor.preprocessor, self.critic.preprocessor

    def get_train_action_dist_cls(self) -> DistributionFactory:
        return self.actor.distributions

    get_exploration_action_dist_cls = get_inference_action_dist_cls = get_train_action_dist_cls

    def _forward(self, batch: dict[str, Tensor], **_: Any) -> dict[str, Any]:
        steps = _steps(batch)
        inputs = self.actor.preprocessor(steps.observations)
        output = self.actor.network(inputs, steps)
        if TAKEN_ACTIONS in batch:
            return self._forward_replay(batch, inputs, output)
        return {
            Columns.EMBEDDINGS: padded(self.critic(inputs, output.memory_outputs), steps.present),
            Columns.ACTION_DIST_INPUTS: self._masked_logits(output.outputs, batch),
        }

    def _forward_replay(
        self, batch: dict[str, Tensor], inputs: Preprocessed, output: ActorOutput
    ) -> dict[str, Any]:
        critic, coefficients = self.action_critic, self.coefficients(inputs, output)
        assert critic is not None
        taken, _ = critic.advantages(coefficients, batch[TAKEN_ACTIONS], batch[Columns.ACTIONS])
        logits = self.actor.distributions.masked(output.outputs, batch.get(ACTION_MASK))
        return {
            Columns.EMBEDDINGS: coefficients[:, :1] + taken,
            Columns.ACTION_DIST_INPUTS: logits[:, None],
        }

    # RLlib's own version first puts every layer in training mode, which is slow and changes nothing here.
    forward_train = _forward

    def compute_values(self, batch: dict[str, Tensor], embeddings: Tensor | None = None) -> Tensor:
        values: Tensor = self._forward(batch)[Columns.EMBEDDINGS] if embeddings is None else embeddings
        return values

    def make_target_networks(self) -> None:
        # The target shares the actor's preprocessor, so the two agree at the start of every update.
        self.target = make_target_network(self.actor.network)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.actor.network, self.target)]

    def forward_target(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        steps = _steps(batch)
        outputs = self.target(self.actor.preprocessor(steps.observations), steps).outputs
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self._masked_logits(outputs, batch)}

    def _masked_logits(self, outputs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return self.actor.distributions.masked(padded(outputs, batch.get(PRESENT)), batch.get(ACTION_MASK))


def _steps(batch: dict[str, Tensor]) -> Steps:
    return Steps(batch[Columns.OBS], batch.get(PRESENT), batch.get(MEMORY))
