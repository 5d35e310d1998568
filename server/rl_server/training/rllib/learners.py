"""RLlib's PPO and APPO learners, set up to run inside this process. Losses and target network are RLlib's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from rl_server.config.settings import Settings
from rl_server.training.model.actor_critic import Actor, Critic
from rl_server.training.model.bodies import Factory
from rl_server.training.rllib.module import FIRST_LOG_PROB, ActorCriticModule
from rl_shared.spaces.layout import Spaces


class _Embedded(TorchLearner):
    extra_loss: Callable[[], Tensor] | None = None
    """Added to RLlib's loss at every minibatch."""

    max_kl_reached = False

    def set_rates(self, lr: float, value_lr: float, entropy: float) -> None:
        """RLlib's own schedules run one update late in PPO, and their place is lost with its state."""
        for name, rate in (("actor", lr), ("critic", value_lr)):
            self.get_optimizer(optimizer_name=name).param_groups[0]["lr"] = rate
        self.max_kl_reached = False
        constant = Scheduler(fixed_value_or_schedule=entropy, framework="torch", device=self._device)
        self.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = constant

    def compute_losses(self, *, fwd_out: Any, batch: Any) -> Any:
        moved = self._moved(fwd_out[DEFAULT_MODULE_ID], batch[DEFAULT_MODULE_ID])
        if moved > self.config.learner_config_dict["max_kl"]:
            self.max_kl_reached = True
            self.get_optimizer(optimizer_name="actor").param_groups[0]["lr"] = 0.0
        losses = super().compute_losses(fwd_out=fwd_out, batch=batch)
        if self.extra_loss is not None:
            losses[DEFAULT_MODULE_ID] = losses[DEFAULT_MODULE_ID] + self.extra_loss()
        return losses

    @torch.no_grad()
    def _moved(self, outputs: Any, minibatch: Any) -> float:
        """The KL since the update began: the mean of r - 1 - log r, for the ratios r of the actions."""
        family = self.module[DEFAULT_MODULE_ID].unwrapped().actor.distributions
        now = family.from_logits(outputs[Columns.ACTION_DIST_INPUTS]).logp(minibatch[Columns.ACTIONS])
        log_ratios = now - minibatch[FIRST_LOG_PROB]
        if Columns.LOSS_MASK in minibatch:
            log_ratios = log_ratios[minibatch[Columns.LOSS_MASK]]
        moved = (log_ratios.expm1() - log_ratios).mean()
        if (ranks := self.config.num_learners) > 1:  # Or one rank would stop the actor before the others.
            torch.distributed.all_reduce(moved.div_(ranks))
        return float(moved)

    def _make_module(self) -> Any:
        # RLlib has just asked Ray for a device, and Ray answers "CPU" unless a cluster is running.
        self._device = self.config.learner_config_dict["device"]
        return super()._make_module()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        # Gradients are clipped for each optimiser, so with two a large value error cannot drown the policy's.
        module = self.module[module_id].unwrapped()
        for name in ("actor", "critic"):
            parameters = list(getattr(module, name).parameters())
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=torch.optim.Adam(parameters, fused=True),
                params=parameters,
            )

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        # RLlib's own clipping, tensor by tensor, is a tenth of a small model's update.
        for _, optimiser in self.get_optimizers_for_module(DEFAULT_MODULE_ID):
            clip_grad_norm_(optimiser.param_groups[0]["params"], self.config.grad_clip, foreach=True)
        return gradients_dict

    def _log_steps_trained_metrics(self, batch: Any) -> None:
        """The run counts steps itself. RLlib would update eight counters at every minibatch."""

    def apply_gradients(self, gradients_dict: Any) -> None:
        super().apply_gradients(gradients_dict)
        self.module[DEFAULT_MODULE_ID].unwrapped().actor.network.keep_in_range()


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


def build_learner(
    spaces: Spaces, settings: Settings, factory: Factory | None, device: torch.device, seed: int, ranks: int
) -> Any:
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
        # Only APPO's loss reads this; see `appo_batch`.
        gamma=train.gamma * train.gae_lambda,
        clip_param=train.clip,
        vf_loss_coeff=1.0,
        use_kl_loss=False,
        grad_clip=train.grad_clip,
    )
    config.learners(
        num_learners=ranks if ranks > 1 else 0,
        learner_class=EmbeddedPPO if settings.algo == "ppo" else EmbeddedAPPO,
        learner_config_dict={"device": device, "max_kl": train.max_kl},
    )
    makers = {
        "make_actor": lambda: Actor(spaces, settings.model, factory),
        "make_critic": lambda actor: Critic(actor, settings.model),
    }
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCriticModule, model_config=makers))
    # RLlib's default zeroes a NaN gradient and trains on. Let it reach the weights, where it is noticed.
    config.framework(torch_skip_nan_gradients=True)
    # Each rank works out the same statistics, and a custom model need not use all of its parameters.
    config.framework(torch_ddp_kwargs={"broadcast_buffers": False, "find_unused_parameters": True})
    # RLlib's own seeding also forces slow deterministic CUDA kernels on the whole process.
    torch.manual_seed(seed)
    return config.build_learner(spaces={DEFAULT_MODULE_ID: (spaces.observation, spaces.action)})
