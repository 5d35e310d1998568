"""The loop that plays a Gymnasium environment with a client's episodes."""

import time
from collections.abc import Callable, Generator, Mapping

from rl_client.envs.loading import Env, EnvSpec
from rl_client.episode import Episode

Steps = Generator[float | None, None, None]
"""A generator that plays as it is iterated. It yields the return when an episode ends, and otherwise None."""
ReadyFactory = Callable[[], Callable[[], bool]]
"""Makes one environment's `ready` function, which may wait and then returns whether to take a step."""


def play(env: Env, start: Callable[[], Episode], ready: Callable[[], bool], seed: int | None) -> Steps:
    """Plays episodes without end, and takes a step whenever `ready()` returns True.

    It yields the return when an episode ends, and otherwise None. If the environment raises, the episode is
    abandoned.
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
    """One environment in this process, with the same interface as `EnvPool`. The creating thread owns it."""

    def __init__(self, spec: EnvSpec) -> None:
        self._env = spec.make()
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space

    def play(
        self, start: Callable[[], Episode], make_ready: ReadyFactory, seed: int | None, episodes: int | None
    ) -> Steps:
        """Plays without end. Episodes here never overlap, so the caller can simply stop after `episodes`."""
        return play(self._env, start, make_ready(), seed)

    def close(self) -> None:
        self._env.close()


class FrameLimiter:
    """A `ready` function that sleeps to hold a frame rate. If `fps` is None, it never sleeps.

    The thread that plays the environment owns it.
    """

    def __init__(self, fps: float | None) -> None:
        self._frame_s = 1 / fps if fps else 0.0
        self._next_frame_at = time.perf_counter()

    def __call__(self) -> bool:
        self._next_frame_at = max(self._next_frame_at + self._frame_s, time.perf_counter())
        if (wait_s := self._next_frame_at - time.perf_counter()) > 0:
            time.sleep(wait_s)
        return True
