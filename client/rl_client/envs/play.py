"""The loop that plays an environment with a client's episodes."""

from collections.abc import Callable, Generator
from typing import Any

from rl_client.envs.adapter import Env, check_first_observation
from rl_client.envs.loading import EnvSpec
from rl_client.episode import Episode
from rl_client.pace import Pace
from rl_shared.spaces.description import MASK_KEY

Steps = Generator[float | None, None, None]
"""A generator that plays as it is iterated. It yields the return when an episode ends, and otherwise None."""
ReadyFactory = Callable[[], Callable[[], bool]]
"""Makes one environment's `ready` function, which may wait and then returns whether to take a step."""
Reset = tuple[Any, dict[str, Any]]
"""The first observation of an episode, and its info."""


def checked_reset(env: Env, spec: EnvSpec, seed: int | None) -> Reset | None:
    """Resets a new environment and checks it. Returns the result, unless it will be too old to play from."""
    observation, info = env.reset(seed=seed)
    check_first_observation(env, observation, info, spec.invalid)
    return None if spec.runs_on else (observation, info)


def play(
    env: Env,
    start: Callable[[], Episode],
    ready: Callable[[], bool],
    seed: int | None,
    first: Reset | None = None,
) -> Steps:
    """Plays episodes without end, and takes a step whenever `ready()` returns True.

    It yields the return when an episode ends, and otherwise None. If the environment raises, the episode is
    abandoned. `first` is the result of the first reset, if that has been done. A lesson makes it void.
    """
    episode = start()
    try:
        observation, info = first if first and not episode.parameters else _reset(env, episode, seed)
        while True:
            if not ready():
                yield None
                continue
            action = episode.act(observation, info.get(MASK_KEY))
            observation, reward, terminated, truncated, info = env.step(action)
            episode.reward(reward)
            if terminated or truncated:
                episode._end_with_any(observation, not terminated, info.get("metrics"))
                yield episode.total_reward
                observation, info = _reset(env, episode := start(), None)
            else:
                yield None
    finally:
        episode.abandon()


def _reset(env: Env, episode: Episode, seed: int | None) -> Reset:
    return env.reset(seed=seed, options=dict(episode.parameters) or None)


def paced(fps: float | None) -> Callable[[], bool]:
    """Returns a `ready` function that sleeps to hold a frame rate. If `fps` is None, it never sleeps."""
    pace = Pace(fps)

    def ready() -> bool:
        pace.wait()
        return True

    return ready


class SingleEnv:
    """One environment in this process, with the same interface as `EnvPool`. The creating thread owns it."""

    def __init__(self, spec: EnvSpec, seed: int | None, raw: object = None) -> None:
        self._env, self._seed = spec.make(raw), seed
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space
        try:
            self._first = checked_reset(self._env, spec, seed)
        except BaseException:
            self.close()
            raise

    def play(self, start: Callable[[], Episode], make_ready: ReadyFactory, episodes: int | None) -> Steps:
        """Plays without end. Episodes here never overlap, so the caller can simply stop after `episodes`."""
        return play(self._env, start, make_ready(), self._seed, self._first)

    def close(self) -> None:
        self._env.close()
