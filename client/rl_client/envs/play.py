"""Drives a Gymnasium environment with a client."""

import time
from collections.abc import Callable, Generator, Mapping

from rl_client.envs.loading import Env, EnvSpec
from rl_client.episode import Episode

Steps = Generator[float | None, None, None]
Pace = Callable[[], Callable[[], bool]]
"""Makes each game's own `ready`."""


def play(env: Env, start: Callable[[], Episode], ready: Callable[[], bool], seed: int | None) -> Steps:
    """Plays for ever, a step whenever `ready()` holds. Yields a return as an episode ends, else None.

    If the game raises, its episode is cut short.
    """
    observation, _ = env.reset(seed=seed)
    episode = start()
    try:
        while True:
            if not ready():
                yield None
                continue
            observation, reward, terminated, truncated, info = env.step(episode.act(observation))
            episode.reward(reward)
            if terminated or truncated:
                metrics = info.get("metrics")
                episode.end(observation, not terminated, metrics if isinstance(metrics, Mapping) else None)
                yield episode.total_reward
                observation, _ = env.reset()
                episode = start()
            else:
                yield None
    finally:
        episode.abandon()


class SingleEnv:
    """One game, in this process. `EnvPool` is its like for several."""

    def __init__(self, spec: EnvSpec) -> None:
        self._env = spec.make()
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space

    def play(self, start: Callable[[], Episode], pace: Pace, seed: int | None, episodes: int | None) -> Steps:
        """Episodes follow one another here, so the caller can simply stop after `episodes`."""
        return play(self._env, start, pace(), seed)

    def close(self) -> None:
        self._env.close()


class FrameLimiter:
    """Keeps a game's own pace, as a real one does. Without `fps` it never waits."""

    def __init__(self, fps: float | None) -> None:
        self._tick_s = 1 / fps if fps else 0.0
        self._next = time.perf_counter()

    def __call__(self) -> bool:
        self._next = max(self._next + self._tick_s, time.perf_counter())
        if (wait_s := self._next - time.perf_counter()) > 0:
            time.sleep(wait_s)
        return True
