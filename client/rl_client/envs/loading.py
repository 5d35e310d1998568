"""Makes the environment that a command line names."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from rl_client.acting.invalid import InvalidValues, Mode
from rl_client.envs import adapter, com, registry, wrappers
from rl_client.envs.adapter import Env, EnvAdapter
from rl_client.envs.viewer import VideoRecorder, Viewer, Window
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
    keywords: tuple[tuple[str, object], ...] = ()
    """The keyword arguments for the factory or the id."""
    render: bool = False
    video: str | None = None
    """The folder to record episodes in."""
    fps: float | None = None

    def make(self, raw: object = None) -> Env:
        """Makes a single-agent environment, or raises `InputError`. Only the calling thread may use it.

        `raw` is the result of `make_raw`, if that has been called.
        """
        raw = self.make_raw() if raw is None else raw
        try:
            env = EnvAdapter(raw, self.name, InvalidValues(self.invalid), self.viewer(raw))
            shrink = self.shrink(env.observation_space)
            return env if shrink is None else _ShrunkEnv(env, shrink)
        except InputError:
            adapter.close(raw)
            raise

    def make_raw(self) -> object:
        """Returns whatever the name makes."""
        name, (module_name, _, attribute) = self.name, self.name.rpartition(":")
        if module_name.endswith(".py") or not all(p.isidentifier() for p in (module_name or "_").split(".")):
            raise InputError(
                f"cannot make {name}: name the module as Python imports it, such as my_game:make"
            )
        try:
            module = None
            if module_name:
                # A console script does not import from the working folder, where a user's own game is.
                sys.path.insert(0, str(Path.cwd()))
                module = importlib.import_module(module_name)
            com.initialise()  # This follows the import, in which a module may choose its COM apartment.
            if module and attribute.isidentifier() and attribute not in gymnasium.registry:
                return self._from_factory(getattr(module, attribute, None))
            if self.arguments:
                raise InputError(
                    f"cannot make {name} for a target: name a function that takes it, as module:make"
                )
            return registry.make(attribute, module_name, self._render_mode() | dict(self.keywords))
        except (ImportError, gymnasium.error.Error) as error:
            raise InputError(f"cannot make {name}: {error}") from error
        except (AssertionError, TypeError, ValueError) as error:
            keywords = self._render_mode() | dict(self.keywords)
            if not any(key in str(error) for key in keywords):  # It is the game's own fault.
                raise
            raise InputError(f"cannot make {name}: {error!s:.300}") from error

    def unwatched(self) -> "EnvSpec":
        """Returns the recipe for a further copy. Only the first is shown or recorded."""
        return self._replace(render=False, video=None)

    def viewer(self, raw: object) -> Viewer:
        # `EnvAdapter` plays the game without these wrappers, which would refuse to render before a reset.
        raw, _ = wrappers.without_standard_wrappers(raw)
        if self.video is not None:
            return VideoRecorder(raw, self.video, self.fps)
        return Window(raw) if self.render else Viewer()

    def shrink(self, space: gymnasium.Space[Any]) -> Shrink | None:
        if (self.downscale, self.bits) == (1, 8):
            return None
        return Shrink(space, downscale=self.downscale, bits=self.bits, invalid=self.invalid)

    def _render_mode(self) -> dict[str, object]:
        return {"render_mode": "human" if self.render else "rgb_array"} if self.render or self.video else {}

    def _from_factory(self, factory: object) -> object:
        if not callable(factory):
            raise InputError(f"cannot make {self.name}: the module has no function or class of that name")
        keywords = dict(self.keywords)
        try:
            signature = inspect.signature(factory)
            if any(x.name == "render_mode" or x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
                keywords = self._render_mode() | keywords
            signature.bind(*self.arguments, **keywords)
        except ValueError:  # A compiled function may have no signature.
            pass
        except TypeError as error:
            given = (
                "the target as its one argument"
                if self.arguments
                else "no argument, unless there are --targets"
            )
            raise InputError(
                f"cannot make {self.name}: {error}; besides --env-arg, it is called with {given}"
            ) from None
        return factory(*self.arguments, **keywords)


class _ShrunkEnv(Env):
    """Applies `Shrink` to each observation of an `EnvAdapter`."""

    def __init__(self, env: Env, shrink: Shrink) -> None:
        self._env, self._shrink = env, shrink
        self.observation_space, self.action_space = shrink.space, env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self._env.reset(seed=seed, options=options)
        return self._shrink(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._env.step(action)
        shrunk = adapter.convert(self._shrink, observation, is_last=terminated or truncated)
        return shrunk, reward, terminated, truncated, info

    def close(self) -> None:
        self._env.close()
