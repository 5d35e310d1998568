"""A worker's whole life. Its main thread makes the game, makes every call to it, and closes it.

Only numbers leave: no object of the game's is copied to another process.
"""

import signal
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gymnasium.spaces import Dict, Space, Tuple

from rl_client.acting import inputs
from rl_client.envs import com, console
from rl_client.envs.loading import Env, EnvSpec
from rl_client.envs.pool import kill_with_parent
from rl_shared.errors import InputError
from rl_shared.spaces.description import children
from rl_shared.spaces.layout import Spaces

_PUMP_EVERY_S = 0.01


class Failure(NamedTuple):
    """A worker's last answer."""

    text: str
    is_mistake: bool
    """Whether the game was named or written wrongly. If not, trying again may help."""


def serve(pipe: Any, spec: EnvSpec) -> None:
    """Answers `make`, then each `reset` and `step`, until the parent closes the pipe."""
    # Windows sends Ctrl+C to every process of a console. The parent then closes the games in order.
    for number in (signal.SIGINT, console.STOP_SIGNAL):
        signal.signal(number, lambda *_: None)
    console.escape_unprintable_output()
    kill_with_parent.wear()
    env = None
    try:
        while request := _next_request(pipe):
            call, argument = request
            if env is None:
                env = spec.make()
                answer: object = Spaces(env.observation_space, env.action_space).descriptions
            else:
                answer = _reset(env, argument) if call == "reset" else _step(env, argument)
            _tell(pipe, answer)
    except InputError as error:
        _tell(pipe, Failure(str(error), is_mistake=True))
    except Exception:
        _tell(pipe, Failure(f"it raised:\n{traceback.format_exc().rstrip()}", is_mistake=False))
    finally:
        if env is not None:
            env.close()


def _next_request(pipe: Any) -> Any:
    with suppress(EOFError, OSError):
        while True:
            com.pump()
            if pipe.poll(_PUMP_EVERY_S):
                return pipe.recv()
    return None


def _tell(pipe: Any, answer: object) -> None:
    with suppress(OSError):  # The parent has left, which the next request shows.
        pipe.send(answer)


def _reset(env: Env, seed: int | None) -> tuple[object, ...]:
    observation, _ = env.reset(seed=seed)
    return _plain(env.observation_space, observation), {}


def _step(env: Env, action: object) -> tuple[object, ...]:
    observation, reward, terminated, truncated, info = env.step(action)
    metrics = info.get("metrics") if terminated or truncated else None
    return (
        _plain(env.observation_space, observation),
        inputs.number("reward", reward),
        bool(terminated),
        bool(truncated),
        {"metrics": inputs.metrics(metrics)} if isinstance(metrics, Mapping) else {},
    )


def _plain(space: Space[Any], observation: object) -> object:
    """As dicts, lists and arrays of numbers, whatever classes the game used."""
    leaves = inputs.split(space, observation, "observation")

    def rebuild(space: Space[Any], name: str) -> object:
        if not isinstance(space, Dict | Tuple):
            return inputs.numbers(name, next(leaves))
        parts = {key: rebuild(part, inner) for key, part, inner in children(space, name)}
        return parts if isinstance(space, Dict) else list(parts.values())

    return rebuild(space, "observation")
