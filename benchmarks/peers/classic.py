"""The classic PolicyClient, with local inference: its side of the game loop and, as a program, its server."""

import sys
from pathlib import Path

import requests
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.policy_client import PolicyClient
from ray.rllib.env.policy_server_input import PolicyServerInput

from benchmarks.peers import ppo, terms


class Player:
    def __init__(self, env, paced: bool, port: int, refresh_steps: int | None = None) -> None:
        """Without `refresh_steps`, it refreshes its weights at RLlib's default interval."""
        session = requests.Session()
        session.trust_env = False  # An HTTP proxy from the environment would take the traffic off loopback.
        manual = {"update_interval": None} if refresh_steps else {}
        self._client = PolicyClient(f"http://127.0.0.1:{port}", "local", session=session, **manual)
        self._client.update_policy_weights()
        self._refresh_steps, self._steps = refresh_steps, 0

    def begin(self, observation) -> None:
        self._episode = self._client.start_episode()

    def act(self, observation):
        return self._client.get_action(self._episode, observation)

    def record(self, observation, reward: float, terminated: bool, truncated: bool) -> None:
        self._client.log_returns(self._episode, reward)
        if terminated or truncated:
            self._client.end_episode(self._episode, observation)
        self._steps += 1
        if self._refresh_steps and self._steps % self._refresh_steps == 0:
            self._client.update_policy_weights()

    def version(self) -> int:
        return self._client.rollout_worker.get_global_vars()["timestep"] // terms.BATCH


def serve(port: str, progress: str) -> None:
    config = ppo.configure(PPOConfig()).training(model=ppo.MODEL)
    # PolicyClient's own worker cannot run with connectors.
    config.env_runners(enable_connectors=False, rollout_fragment_length=terms.FRAGMENT)
    config.offline_data(input_=lambda context: PolicyServerInput(context, "127.0.0.1", int(port)))
    ppo.train(config.build(), lambda result: result["num_env_steps_trained"], Path(progress))


if __name__ == "__main__":
    serve(*sys.argv[1:])
