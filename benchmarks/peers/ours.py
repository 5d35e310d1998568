"""rl-client's side of the game loop."""

from benchmarks.peers import terms
from rl_client import Client


class Player:
    def __init__(self, env, paced: bool, port: int, token: str) -> None:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        self._client = Client(f"ws://127.0.0.1:{port}", token=token, seed=terms.SEED, **spaces)
        self._paced = paced

    def begin(self, observation) -> None:
        self._episode = self._client.episode()

    def act(self, observation):
        if not self._paced:
            self._client.wait_for_learner()
        return self._episode.act(observation)

    def record(self, observation, reward: float, terminated: bool, truncated: bool) -> None:
        self._episode.reward(reward)
        if terminated or truncated:
            self._episode.end(observation, truncated=not terminated)

    def version(self) -> int:
        return self._client.status().version
