"""Stable-Baselines3's PPO, SAC and DQN, with the settings that RL Baselines3 Zoo has tuned for each game.

The Zoo has schedules for a longer run. Here they span the steps that are compared.
"""

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.real_time import greedy_score


def _falling(first):
    return lambda share_left: first * max(share_left, 0)


def _layers(*widths):
    return {"net_arch": list(widths)}


# ruff: noqa: C408
# fmt: off
LANDER = 16, dict(n_steps=1024, batch_size=64, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01)
_PPO = {
    "Pendulum": (4, dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)),
    "CartPole": (8, dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20,
                         learning_rate=_falling(1e-3), clip_range=_falling(0.2))),
    "LunarLander": LANDER,
    "LunarLanderContinuous": LANDER,
}
"""The number of environments, and the settings."""
_OFF_POLICY = {
    "Pendulum": (SAC, dict(learning_rate=1e-3)),
    "LunarLanderContinuous": (SAC, dict(learning_rate=_falling(7.3e-4), tau=0.01, learning_starts=10_000,
                                        policy_kwargs=_layers(400, 300))),
    "CartPole": (DQN, dict(learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
                           target_update_interval=10, train_freq=256, gradient_steps=128,
                           exploration_fraction=0.16, exploration_final_eps=0.04,
                           policy_kwargs=_layers(256, 256))),
    "LunarLander": (DQN, dict(learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0,
                              target_update_interval=250, train_freq=4, gradient_steps=-1,
                              exploration_fraction=0.12, exploration_final_eps=0.1,
                              policy_kwargs=_layers(256, 256))),
}
# fmt: on


def score(name, task, is_ppo, seed):
    """PPO finishes the batch that it has begun, so it may play more steps than the others."""
    torch.set_num_threads(1)
    if is_ppo:
        algorithm, (copies, settings) = PPO, _PPO[name]
    else:
        copies, (algorithm, settings) = 1, _OFF_POLICY[name]
    model = algorithm("MlpPolicy", make_vec_env(task.make, copies, seed), seed=seed, device="cpu", **settings)
    model.learn(task.steps)

    def act(observation, _):
        return model.predict(observation, deterministic=True)[0]

    return greedy_score(task.make, lambda: act, task.episodes)
