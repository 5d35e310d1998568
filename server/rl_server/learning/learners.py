"""RLlib's PPO and APPO learners, set up to run inside this process. Losses and target network are RLlib's."""

import math
from typing import Any

import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_server.learning.module import ActorCritic
from rl_server.settings import Settings
from rl_shared.spaces import Spaces


class _Embedded(TorchLearner):
    def _make_module(self) -> Any:
        # RLlib has just asked Ray for a device, and Ray answers "CPU" unless a cluster is running.
        self._device = self.config.learner_config_dict["device"]
        return super()._make_module()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        # RLlib clips gradients for each optimiser, so with two a large value error cannot drown the policy's.
        module = self.module[module_id].unwrapped()
        for name, lr in (("actor", config.lr), ("critic", config.learner_config_dict["value_lr"])):
            parameters = list(getattr(module, name).parameters())
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=torch.optim.Adam(parameters, fused=True),
                params=parameters,
                lr_or_lr_schedule=lr,
            )

    def apply_gradients(self, gradients_dict: Any) -> None:
        super().apply_gradients(gradients_dict)
        self.module[DEFAULT_MODULE_ID].unwrapped().actor.head.keep_in_range()


class EmbeddedPPO(_Embedded, PPOTorchLearner):
    pass


class EmbeddedAPPO(_Embedded, APPOTorchLearner):
    """APPO without its own thread, which needs a cluster and turns any exception into a hang.

    The inbox already lets games play while the learner trains.
    """

    def build(self) -> None:
        super().build()
        self.shutdown()

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return Learner.update(self, *args, **kwargs)


def build_learner_group(spaces: Spaces, settings: Settings, device: torch.device, seed: int) -> Any:
    train = settings.train
    if settings.algo == "ppo":
        # With RLlib's default value clip, an error past 3.16 gives the critic no gradient at all.
        config = PPOConfig().training(vf_clip_param=math.inf)
    else:
        # RLlib multiplies these four into the target network's period: here, one update of any size.
        config = APPOConfig().training(
            target_network_update_freq=1,
            circular_buffer_num_batches=1,
            circular_buffer_iterations_per_batch=1,
            train_batch_size_per_learner=1,
            tau=1.0,
        )
    config.training(
        lr=train.lr,
        gamma=train.gamma,
        clip_param=train.clip,
        entropy_coeff=train.entropy,
        vf_loss_coeff=1.0,
        use_kl_loss=False,
        grad_clip=train.grad_clip,
        grad_clip_by="global_norm",
    )
    config.learners(
        num_learners=0,
        learner_class=EmbeddedPPO if settings.algo == "ppo" else EmbeddedAPPO,
        learner_config_dict={"device": device, "value_lr": train.value_lr},
    )
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCritic, model_config={"hidden": settings.model.hidden}))
    # RLlib's default zeroes a NaN gradient and trains on. Let it reach the weights, where it is noticed.
    config.framework(torch_skip_nan_gradients=True)
    # RLlib's own seeding also forces slow deterministic CUDA kernels on the whole process.
    torch.manual_seed(seed)
    return config.build_learner_group(spaces={DEFAULT_MODULE_ID: (spaces.observation, spaces.action)})
