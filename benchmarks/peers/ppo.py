"""What the two peers' servers share: RLlib's PPO, set as rl-client sets it, all in one process."""

import math
from collections.abc import Callable
from pathlib import Path

import gymnasium
from ray.rllib.algorithms.ppo import PPOConfig

from benchmarks.peers import terms

MODEL = {"fcnet_hiddens": terms.HIDDEN, "fcnet_activation": "tanh", "vf_share_layers": False}


def configure(config: PPOConfig) -> PPOConfig:
    env = gymnasium.make(terms.GAME)
    config.environment(observation_space=env.observation_space, action_space=env.action_space)
    # With no remote workers Ray starts no cluster, which would only compete for the cores.
    config.env_runners(num_env_runners=0).framework("torch").debugging(seed=terms.SEED, log_sys_usage=False)
    return config.training(
        train_batch_size=terms.BATCH,
        minibatch_size=terms.MINIBATCH,
        num_epochs=terms.EPOCHS,
        lr=terms.LR,
        gamma=terms.GAMMA,
        lambda_=terms.GAE_LAMBDA,
        clip_param=terms.CLIP,
        entropy_coeff=terms.ENTROPY,
        grad_clip=terms.GRAD_CLIP,
        vf_clip_param=math.inf,
        use_kl_loss=False,
        kl_coeff=0.0,
    )


def train(algorithm, steps_trained: Callable[[dict], float], progress: Path) -> None:
    """Trains for ever. `progress` gets a 0 at once, and then the total of trained steps at each update."""
    with progress.open("w", buffering=1) as lines:
        print(0, file=lines)
        while True:
            print(int(steps_trained(algorithm.train())), file=lines)
