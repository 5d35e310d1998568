"""The code of a worker process. Its main thread makes the environment, makes every call to it and closes it.

Only plain data is sent to the parent. No object of the game's own classes is copied to another process.
"""

import signal
import traceback
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gymnasium.spaces import Dict, Space, Tuple

from rl_client.acting import inputs
from rl_client.acting.invalid import InvalidValues
from rl_client.envs import com, console
from rl_client.envs.adapter import Env, convert
from rl_client.envs.loading import EnvSpec
from rl_client.envs.pool import kill_with_parent
from rl_shared.errors import InputError
from rl_shared.spaces.description import children
from rl_shared.spaces.layout import Spaces

_PUMP_INTERVAL_S = 0.01


class Failure(NamedTuple):
    """The last reply of a worker that has failed. It is immutable, so any thread may read it."""

    text: str
    is_input_error: bool
    """Whether the environment is misnamed or returned invalid values. If not, a restart may help."""


def serve(pipe: Any, spec: EnvSpec) -> None:
    """Answers `make`, then each `reset` and `step`, until the parent closes the pipe."""
    # Windows sends Ctrl+C to every process of a console. A worker ignores it, so that the parent can close
    # the environments cleanly.
    for number in (signal.SIGINT, console.STOP_SIGNAL):
        signal.signal(number, lambda *_: None)
    console.escape_unprintable_output()
    kill_with_parent.watch_parent()
    env, invalid = None, InvalidValues(spec.invalid)
    try:
        while request := _next_request(pipe):
            call, argument = request
            if env is None:
                env = spec.make()
                reply: object = Spaces(env.observation_space, env.action_space).descriptions
            else:
                reply = (_reset if call == "reset" else _step)(env, argument, invalid)
            _reply(pipe, reply)
    except InputError as error:
        _reply(pipe, Failure(str(error), is_input_error=True))
    except Exception:
        _reply(pipe, Failure(f"it raised:\n{traceback.format_exc().rstrip()}", is_input_error=False))
    finally:
        if env is not None:
            env.close()


def _next_request(pipe: Any) -> Any:
    """Waits for a request while handling window messages. Returns None once the pipe is closed."""
    with suppress(EOFError, OSError):
        while True:
            com.pump()
            # On Windows, Ctrl+C interrupts the wait although the signal itself is ignored.
            with suppress(InterruptedError):
                if pipe.poll(_PUMP_INTERVAL_S):
                    return pipe.recv()
    return None


def _reply(pipe: Any, reply: object) -> None:
    with suppress(OSError):  # If the parent is gone, the next read ends the loop.
        pipe.send(reply)


def _reset(env: Env, arguments: tuple[int | None, Any], invalid: InvalidValues) -> tuple[object, ...]:
    observation, info = env.reset(seed=arguments[0], options=arguments[1])
    return _plain_observation(env.observation_space, observation, invalid), info


def _step(env: Env, action: object, invalid: InvalidValues) -> tuple[object, ...]:
    observation, reward, terminated, truncated, info = env.step(action)
    to_plain = partial(_plain_observation, env.observation_space, invalid=invalid)
    return (
        convert(to_plain, observation, is_last=terminated or truncated),
        inputs.one_number("reward", reward, invalid),
        terminated,
        truncated,
        {"metrics": inputs.metrics(info["metrics"], invalid)} if "metrics" in info else info,
    )


def _plain_observation(space: Space[Any], observation: object, invalid: InvalidValues) -> object:
    """Converts an observation to dicts, lists and numeric arrays, whatever classes the game used."""
    leaves = inputs.split(space, observation, "observation")

    def rebuild(space: Space[Any], name: str) -> object:
        if not isinstance(space, Dict | Tuple):
            return inputs.numbers(name, next(leaves), invalid)
        parts = {key: rebuild(part, part_name) for key, part, part_name in children(space, name)}
        return parts if isinstance(space, Dict) else list(parts.values())

    return rebuild(space, "observation")
