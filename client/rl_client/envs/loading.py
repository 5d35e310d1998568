"""Makes the Gymnasium environment that a command line names."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from rl_client.envs import com
from rl_client.shrink import Shrink
from rl_shared.errors import InputError

Env = gymnasium.Env[Any, Any]


class EnvSpec(NamedTuple):
    """The recipe for an environment. It is immutable, so any thread may read it.

    A worker is sent this recipe, because an environment itself never leaves the process that made it.
    """

    name: str
    """A Gymnasium id, `module:id` for an id that the module registers, or `module:factory`."""
    arguments: tuple[int | str, ...] = ()
    """The arguments for the factory."""
    downscale: int = 1
    bits: int = 8

    def make(self) -> Env:
        """Makes the environment, or raises `InputError`. Only the calling thread may use the result."""
        env = _make(self.name, self.arguments)
        if (self.downscale, self.bits) == (1, 8):
            return env
        try:
            return _ShrunkEnv(env, Shrink(env.observation_space, downscale=self.downscale, bits=self.bits))
        except InputError:
            env.close()
            raise


def _make(name: str, arguments: tuple[int | str, ...]) -> Env:
    module_name, _, attribute = name.rpartition(":")
    if module_name.endswith(".py") or not all(p.isidentifier() for p in (module_name or "_").split(".")):
        raise InputError(f"cannot make {name}: name the module as Python imports it, such as my_game:make")
    try:
        module = None
        if module_name:
            # A console script does not import from the working folder, which is where a user's own game is.
            sys.path.insert(0, str(Path.cwd()))
            module = importlib.import_module(module_name)
        com.initialise()  # This follows the import, during which a module may choose its own COM apartment.
        if module and attribute.isidentifier() and attribute not in gymnasium.registry:
            return _from_factory(name, getattr(module, attribute, None), arguments)
        if arguments:
            raise InputError(
                f"cannot make {name} for a target: name a function that takes it, as module:make"
            )
        return gymnasium.make(attribute)
    except (ImportError, gymnasium.error.Error) as error:
        raise InputError(f"cannot make {name}: {error}") from error


def _from_factory(name: str, factory: object, arguments: tuple[int | str, ...]) -> Env:
    if not callable(factory):
        raise InputError(f"cannot make {name}: the module has no function or class of that name")
    try:
        inspect.signature(factory).bind(*arguments)
    except ValueError:  # A compiled function may have no signature.
        pass
    except TypeError as error:
        given = "the target as its one argument" if arguments else "no argument, unless there are --targets"
        raise InputError(f"cannot make {name}: {error}; it is called with {given}") from None
    env: Env = factory(*arguments)
    if not all(
        hasattr(env, part) for part in ("observation_space", "action_space", "reset", "step", "close")
    ):
        raise InputError(f"{name} returned a {type(env).__name__}, not a Gymnasium environment")
    return env


class _ShrunkEnv(Env):
    """Applies `Shrink` to each observation.

    It is not a Gymnasium wrapper, because those reject an environment that does not subclass `gymnasium.Env`.
    """

    def __init__(self, env: Env, shrink: Shrink) -> None:
        self._env, self._shrink = env, shrink
        self.observation_space, self.action_space = shrink.space, env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self._env.reset(seed=seed)
        return self._shrink(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = self._env.step(action)
        return self._shrink(observation), *rest

    def close(self) -> None:
        self._env.close()
