"""Actor and critic in the shape that RLlib's learners ask for.

RLlib's own catalog cannot build models for many common spaces, and its modules do not export cleanly.
"""

from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import (
    TARGET_NETWORK_ACTION_DIST_INPUTS,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rl_server.learning.model import Actor, Critic
from rl_server.learning.moments import Moments
from rl_shared.spaces import Spaces, width

ACTION_MASK = "action_mask"
VALUE_GAIN = "value_gain"
"""An optional column that multiplies the critic's values, for a batch whose rewards are multiplied too."""


class ActorCritic(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    def setup(self) -> None:
        spaces = Spaces.of(self.observation_space, self.action_space)
        self.actor = Actor(spaces, self.model_config["hidden"])
        self.critic = Critic(spaces, self.model_config["hidden"])
        self.observed = Moments((width(spaces.observation),))

    def observe(self, observations: Tensor) -> None:
        """Moves the normaliser towards observations [n, *shape]."""
        self.observed.add(self.actor.normaliser.flatten(observations))
        self.actor.normaliser.follow(self.observed)

    def _forward(self, batch: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        features = self.actor.normaliser(batch[Columns.OBS])
        outputs = self.actor.head(features, batch.get(ACTION_MASK))
        return {Columns.EMBEDDINGS: features, Columns.ACTION_DIST_INPUTS: outputs}

    def compute_values(self, batch: dict[str, Tensor], embeddings: Tensor | None = None) -> Tensor:
        features = self.actor.normaliser(batch[Columns.OBS]) if embeddings is None else embeddings
        values: Tensor = self.critic(features)
        return values * batch[VALUE_GAIN] if VALUE_GAIN in batch else values

    def make_target_networks(self) -> None:
        # The target shares the actor's normaliser, so the two agree at the start of every update.
        self.target = make_target_network(self.actor.head)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.actor.head, self.target)]

    def forward_target(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        features = self.actor.normaliser(batch[Columns.OBS])
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self.target(features, batch.get(ACTION_MASK))}
