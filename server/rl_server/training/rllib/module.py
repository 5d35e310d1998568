"""Actor and critic in the shape that RLlib's learners ask for.

RLlib's own catalog cannot build models for many common spaces, and its modules do not export cleanly.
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

from rl_server.training.algo.rollout_batch import ACTION_MASK, RolloutBatch
from rl_server.training.model.actor_critic import Actor, Critic, Steps, padded
from rl_server.training.model.distribution import DistributionFactory
from rl_server.training.model.preprocessor import Normaliser
from rl_server.training.model.running_mean_std import RunningMeanStd

PRESENT, MEMORY = "present", "memory"
"""The columns of a batch of rows that `Steps` needs."""
FIRST_LOG_PROB = "first_log_prob"
"""Of each action under the learner's policy, as the update began."""
VALUE_GAIN = "value_gain"
"""An optional column that multiplies the critic's values, for a batch whose rewards are multiplied too."""

_LEAST_INHERITED_SAMPLES = 1000


class ActorCriticModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    """A batch's `obs` are slot numbers in `slots`, which the learner sets before each update."""

    slots: RolloutBatch | None = None

    def setup(self) -> None:
        self.actor: Actor = self.model_config["make_actor"]()
        self.critic: Critic = self.model_config["make_critic"](self.actor)
        self.observed = nn.ModuleList(
            RunningMeanStd((scale.mean.numel(),)) for scale in self.actor.preprocessor.normalisers
        )

    def observe(self, slots: RolloutBatch) -> None:
        """Moves the normalisers towards the observations of these steps."""
        for chunk in slots.is_step.nonzero()[:, 0].split(slots.pass_slots):
            samples = self.actor.preprocessor.samples(slots.observations(chunk))
            for (_, moments), sample in zip(self._scales(), samples, strict=True):
                moments.add(sample)
        for scale, moments in self._scales():
            scale.follow(moments)

    def inherit(self, weights: dict[str, Tensor], steps: int) -> None:
        """Takes up an earlier run's actor, whose normalisers one new batch must not recalibrate."""
        unfitted = [torch.cat([scale.mean, scale.log_std]) for scale, _ in self._scales()]
        self.actor.set_weights(weights)
        for (scale, moments), before in zip(self._scales(), unfitted, strict=True):
            if not torch.cat([scale.mean, scale.log_std]).equal(before):
                moments.count.fill_(max(steps, _LEAST_INHERITED_SAMPLES))
                moments.mean.copy_(scale.mean.flatten())
                moments.variance.copy_(torch.exp(2 * scale.log_std.double()).flatten())

    def _scales(self) -> list[tuple[Normaliser, Any]]:
        return list(zip(self.actor.preprocessor.normalisers, self.observed, strict=True))

    def get_train_action_dist_cls(self) -> DistributionFactory:
        return self.actor.distributions

    get_exploration_action_dist_cls = get_inference_action_dist_cls = get_train_action_dist_cls

    def _forward(self, batch: dict[str, Tensor], **_: Any) -> dict[str, Any]:
        steps = self._steps(batch)
        seen = self.actor.preprocessor(steps.observations)
        output = self.actor.network(seen, steps)
        return {
            Columns.EMBEDDINGS: padded(self.critic(seen, output.recalled), steps.present),
            Columns.ACTION_DIST_INPUTS: self._laid_out(output.outputs, batch),
        }

    # RLlib's would first set every layer to the training mode that it never leaves.
    forward_train = _forward

    def compute_values(self, batch: dict[str, Tensor], embeddings: Tensor | None = None) -> Tensor:
        values: Tensor = self._forward(batch)[Columns.EMBEDDINGS] if embeddings is None else embeddings
        return values * batch[VALUE_GAIN] if VALUE_GAIN in batch else values

    def make_target_networks(self) -> None:
        # The target shares the actor's senses, so the two agree at the start of every update.
        self.target = make_target_network(self.actor.network)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.actor.network, self.target)]

    def forward_target(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        steps = self._steps(batch)
        outputs = self.target(self.actor.preprocessor(steps.observations), steps).outputs
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self._laid_out(outputs, batch)}

    def _steps(self, batch: dict[str, Tensor]) -> Steps:
        assert self.slots is not None
        present = batch.get(PRESENT)
        slots = batch[Columns.OBS] if present is None else batch[Columns.OBS][present]
        return Steps(self.slots.observations(slots), present, batch.get(MEMORY))

    def _laid_out(self, outputs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return self.actor.distributions.masked(padded(outputs, batch.get(PRESENT)), batch.get(ACTION_MASK))
