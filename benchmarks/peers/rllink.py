"""RLlink: its side of the game loop and, run as a program, its server.

RLlib ships the protocol but no client class. This one makes the protocol's on-policy exchange: it sends a
batch, and waits for the weights that were trained on it.
"""

import socket
import sys
from pathlib import Path

import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import COMPONENT_RL_MODULE, Columns
from ray.rllib.env.external.env_runner_server_for_external_inference import (
    EnvRunnerServerForExternalInference,
)
from ray.rllib.env.external.rllink import RLlink, get_rllink_message, send_rllink_message
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from benchmarks.peers import ppo, terms


def _config() -> PPOConfig:
    return ppo.configure(PPOConfig()).rl_module(model_config=ppo.MODEL)


class Player:
    def __init__(self, env, paced: bool, port: int) -> None:
        self._actor = _config().get_rl_module_spec(env=env, inference_only=True).build()
        self._random = np.random.default_rng(terms.SEED)
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ended, self._steps = [], 0
        self._exchange(RLlink.GET_STATE)

    def begin(self, observation) -> None:
        self._episode = SingleAgentEpisode(observations=[observation])

    def act(self, observation) -> int:
        outputs = self._actor.forward_exploration({Columns.OBS: torch.from_numpy(observation[None])})
        logits = outputs[Columns.ACTION_DIST_INPUTS].numpy()[0]
        self._action = int(np.argmax(logits + self._random.gumbel(size=len(logits))))
        logp = logits[self._action] - np.logaddexp.reduce(logits)
        self._outputs = {Columns.ACTION_DIST_INPUTS: logits, Columns.ACTION_LOGP: float(logp)}
        return self._action

    def record(self, observation, reward: float, terminated: bool, truncated: bool) -> None:
        episode = self._episode
        ending = {"terminated": terminated, "truncated": truncated}
        episode.add_env_step(observation, self._action, reward, extra_model_outputs=self._outputs, **ending)
        self._steps += 1
        full = self._steps % terms.BATCH == 0
        if full and not episode.is_done:
            self._episode = episode.cut()
        if full or episode.is_done:
            # As whole arrays, the steps take far fewer bytes than one by one.
            self._ended.append(episode.to_numpy().get_state())
        if full:
            self._exchange(RLlink.EPISODES_AND_GET_STATE, episodes=self._ended)
            self._ended = []

    def version(self) -> int:
        return self._version

    def _exchange(self, request: RLlink, **body) -> None:
        send_rllink_message(self._socket, {"type": request.name, **body})
        _, reply = get_rllink_message(self._socket)
        self._actor.set_state(reply["state"][COMPONENT_RL_MODULE])
        self._version = reply["state"]["weights_seq_no"]


def serve(port: str, progress: str) -> None:
    config = _config().environment(env_config={"port": int(port)})
    config.env_runners(env_runner_cls=EnvRunnerServerForExternalInference)
    # RLlib stores config and weights for remote workers even when it has none. Nothing reads them, and
    # nothing else needs a cluster.
    ray.put = lambda value: None
    # PPO trains on all that it has sampled. The learner's own count takes a step once for each epoch.
    ppo.train(config.build_algo(), lambda result: result["num_env_steps_sampled_lifetime"], Path(progress))


if __name__ == "__main__":
    serve(*sys.argv[1:])
