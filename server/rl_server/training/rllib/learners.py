"""RLlib's PPO and APPO learners, set up to be stepped one minibatch at a time without a Ray cluster."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch import Tensor

from rl_server.config.settings import Settings
from rl_server.training.model.action_critic import ActionCritic
from rl_server.training.model.actor_critic import Actor, Critic, make_networks
from rl_server.training.model.custom import Factory
from rl_server.training.rllib.module import ACTION_MASK, MEMORY, PRESENT, TAKEN_ACTIONS, ActorCriticModule
from rl_shared.spaces.layout import Spaces

ACTION_CRITIC = "action_critic"
_WEIGHT_DECAY = {ACTION_CRITIC: 0.01}
"""Without it, weights that are trained for days grow until the learning rate hardly moves them."""

ZERO_WEIGHT_LOG_PROB = 1e4
"""The behaviour log-probability for a slot that is no step, which makes its ratio exactly 0.

A masked ratio that overflowed would still turn the gradient into NaN.
"""
MAX_IMPORTANCE_WEIGHT = 2.0


class _LatestMetrics(dict[str, Any]):
    """Keeps what a loss has logged last. RLlib's own logger takes as long as the loss itself."""

    def log_dict(self, values: dict[str, Any], **_: object) -> None:
        self.update(values)


class RLlibLearner(TorchLearner):
    """The calls that the updates in `algo` make, on either RLlib learner. The training thread owns it."""

    @property
    def actor_critic(self) -> ActorCriticModule:
        """The module itself, without the wrapper that averages gradients between learner processes."""
        module: ActorCriticModule = self.module[DEFAULT_MODULE_ID].unwrapped()
        return module

    @property
    def networks(self) -> list[str]:
        """The names of the networks. Each has its own Adam optimiser, under the same name."""
        return ["actor", "critic", *([] if self.actor_critic.action_critic is None else [ACTION_CRITIC])]

    def set_learning_rate(self, network: str, rate: float) -> None:
        self.get_optimizer(optimizer_name=network).param_groups[0]["lr"] = rate

    def set_entropy_weight(self, weight: float) -> None:
        """RLlib's own schedules are not used: PPO's run one update late, and all forget their position."""
        constant = Scheduler(fixed_value_or_schedule=weight, framework="torch", device=self._device)
        self.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = constant

    def loss(self, minibatch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns RLlib's loss, and the current policy's outputs with masks applied."""
        batch = {DEFAULT_MODULE_ID: minibatch}
        outputs = self.module.forward_train(batch)
        loss = self.compute_losses(fwd_out=outputs, batch=batch)[DEFAULT_MODULE_ID]
        return loss, outputs[DEFAULT_MODULE_ID][Columns.ACTION_DIST_INPUTS].detach()

    def replay_loss(self, minibatch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns PPO's loss over several actions for each step, and the policy's outputs [n, 1, outputs]."""
        by_step = Columns.ACTIONS, Columns.ACTION_LOGP, Columns.ADVANTAGES, Columns.VALUE_TARGETS
        steps = minibatch.get(PRESENT, slice(None))
        batch = {
            name: minibatch[name][steps] for name in {*by_step, TAKEN_ACTIONS, ACTION_MASK} & {*minibatch}
        }
        batch |= {name: minibatch[name] for name in {Columns.OBS, PRESENT, MEMORY} & {*minibatch}}
        batch[Columns.ACTION_DIST_INPUTS] = batch[Columns.ACTION_LOGP]  # Required, but never read.
        outputs = self.module.forward_train({DEFAULT_MODULE_ID: batch})[DEFAULT_MODULE_ID]
        config = self.config.learner_config_dict["replay_config"]
        loss = PPOTorchLearner.compute_loss_for_module(
            self, module_id=DEFAULT_MODULE_ID, config=config, batch=batch, fwd_out=outputs
        )
        return loss, outputs[Columns.ACTION_DIST_INPUTS]

    def step(self, loss: Tensor, networks: Sequence[str], max_norm: float) -> list[Tensor]:
        """Takes one gradient step for these networks, and returns the norm of each one's gradient.

        Each is clipped by itself, so that a large value error cannot shrink the actor's gradient. With
        several learner processes, the gradients are averaged first. RLlib's and torch's own routines for this
        are slow on a small model. RLlib's would also turn a NaN into 0, where the update must notice it.
        """
        for parameter in self._params.values():
            parameter.grad = None
        torch.autograd.backward(loss)
        norms = []
        for name in networks:
            optimiser = self.get_optimizer(optimizer_name=name)
            gradients = [x.grad.ravel() for x in optimiser.param_groups[0]["params"] if x.grad is not None]
            norms.append(
                torch.stack([each @ each for each in gradients] or [loss.new_zeros(())]).sum().sqrt()
            )
            # Fused Adam divides the gradients by this, as it does for mixed precision.
            optimiser.grad_scale, optimiser.found_inf = ((norms[-1] + 1e-6) / max_norm).clamp(min=1), None
            optimiser.step()
        return norms

    def last_losses(self) -> dict[str, float]:
        """Returns the terms of the latest minibatch's loss."""
        return {name: float(self.metrics[name].detach()) for name in ("policy_loss", "vf_loss", "entropy")}

    def build(self) -> None:
        super().build()
        # This stops APPO's own learner thread. The inbox already lets games play while the learner trains.
        self.shutdown()
        self.metrics = _LatestMetrics()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        for name in self.networks:
            parameters = list(self.actor_critic.trained_by(name).values())
            self.register_optimizer(
                module_id=module_id,
                optimizer_name=name,
                optimizer=torch.optim.AdamW(parameters, weight_decay=_WEIGHT_DECAY.get(name, 0), fused=True),
                params=parameters,
            )

    def _make_module(self) -> Any:
        # RLlib has just asked Ray for a device, and Ray answers "CPU" unless a cluster is running.
        self._device = self.config.learner_config_dict["device"]
        return super()._make_module()


class _PPO(RLlibLearner, PPOTorchLearner):
    pass


class _APPO(RLlibLearner, APPOTorchLearner):
    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Tensor], fwd_out: dict[str, Tensor]
    ) -> Tensor:
        """Hides the critic from RLlib's loss, as `algo/vtrace.py` explains, and fits it to fixed targets."""
        values = fwd_out[Columns.EMBEDDINGS]
        without_critic = fwd_out | {Columns.EMBEDDINGS: torch.zeros_like(values)}
        loss: Tensor = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=without_critic
        )
        value_loss = (values - batch[Columns.VALUE_TARGETS])[batch[Columns.LOSS_MASK]].square().mean()
        self.metrics["vf_loss"] = value_loss
        return loss + value_loss


def build_rllib_learner(
    spaces: Spaces,
    settings: Settings,
    factory: Factory | None,
    device: torch.device,
    seed: int,
    world_size: int,
) -> RLlibLearner:
    def ppo_config() -> PPOConfig:
        # With RLlib's default value clip, an error past 3.16 gives the critic no gradient at all.
        return PPOConfig().training(vf_clip_param=math.inf, vf_loss_coeff=1.0, **shared)

    def make_action_critic(actor: Actor, critic: Critic) -> ActionCritic | None:
        is_on = settings.train.replay != "off"
        return ActionCritic(spaces.actions, actor, critic, settings.model) if is_on else None

    shared = {"clip_param": settings.train.clip, "use_kl_loss": False}
    if settings.algo == "ppo":
        config = ppo_config().learners(learner_class=_PPO)
    else:
        config = APPOConfig().learners(learner_class=_APPO)
        config.training(vtrace_clip_pg_rho_threshold=MAX_IMPORTANCE_WEIGHT, vf_loss_coeff=0.0, **shared)
    own = {"device": device, "replay_config": ppo_config()}
    config.learners(num_learners=world_size if world_size > 1 else 0, learner_config_dict=own)
    makers = {
        "make_networks": lambda: make_networks(spaces, settings.model, factory),
        "make_action_critic": make_action_critic,
    }
    config.rl_module(rl_module_spec=RLModuleSpec(ActorCriticModule, model_config=makers))
    # Every process computes the same normaliser statistics, and a custom model may have unused parameters.
    config.framework(torch_ddp_kwargs={"broadcast_buffers": False, "find_unused_parameters": True})
    # RLlib's own seeding would also force slow deterministic CUDA kernels on the whole process.
    torch.manual_seed(seed)
    learner: RLlibLearner = config.build_learner(
        spaces={DEFAULT_MODULE_ID: (spaces.observation, spaces.action)}
    )
    return learner
