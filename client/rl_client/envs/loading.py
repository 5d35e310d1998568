"""Makes the environment that a command line names."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from rl_client.acting.invalid import InvalidValues, Mode
from rl_client.envs import adapter, com, registry
from rl_client.envs.adapter import Env, EnvAdapter
from rl_client.shrink import Shrink
from rl_shared.errors import InputError


class EnvSpec(NamedTuple):
    """The recipe for an environment. It is immutable, so any thread may read it.

    A worker is sent this recipe, because an environment itself never leaves the process that made it.
    """

    name: str
    """An id, `module:id` for an id that the module registers, or `module:factory`."""
    arguments: tuple[int | str, ...] = ()
    """The arguments for the factory."""
    downscale: int = 1
    bits: int = 8
    invalid: Mode = "raise"
    runs_on: bool = False
    """Whether the game goes on in real time while the client joins its server."""

    def make(self) -> Env:
        """Makes the environment, or raises `InputError`. Only the calling thread may use the result."""
        game = _make(self.name, self.arguments)
        try:
            env = EnvAdapter(game, self.name, InvalidValues(self.invalid))
            if (self.downscale, self.bits) == (1, 8):
                return env
            space = env.observation_space
            return _ShrunkEnv(
                env, Shrink(space, downscale=self.downscale, bits=self.bits, invalid=self.invalid)
            )
        except InputError:
            adapter.close(game)
            raise


def _make(name: str, arguments: tuple[int | str, ...]) -> object:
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
        return registry.make(attribute, module_name)
    except (ImportError, gymnasium.error.Error) as error:
        raise InputError(f"cannot make {name}: {error}") from error


def _from_factory(name: str, factory: object, arguments: tuple[int | str, ...]) -> object:
    if not callable(factory):
        raise InputError(f"cannot make {name}: the module has no function or class of that name")
    try:
        inspect.signature(factory).bind(*arguments)
    except ValueError:  # A compiled function may have no signature.
        pass
    except TypeError as error:
        given = "the target as its one argument" if arguments else "no argument, unless there are --targets"
        raise InputError(f"cannot make {name}: {error}; it is called with {given}") from None
    return factory(*arguments)


class _ShrunkEnv(Env):
    """Applies `Shrink` to each observation of an `EnvAdapter`."""

    def __init__(self, env: Env, shrink: Shrink) -> None:
        self._env, self._shrink = env, shrink
        self.observation_space, self.action_space = shrink.space, env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self._env.reset(seed=seed)
        return self._shrink(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._env.step(action)
        shrunk = adapter.convert(self._shrink, observation, is_last=terminated or truncated)
        return shrunk, reward, terminated, truncated, info

    def close(self) -> None:
        self._env.close()
