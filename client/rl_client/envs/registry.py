"""Makes an environment from its id, and first imports the installed package that registers that id."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

from rl_shared.errors import InputError

_KNOWN_PACKAGES = {
    r"ALE/|\w+(NoFrameskip|Deterministic)-v[04]$": ("ale-py", "ale_py"),
    r"MinAtar/": ("minatar", "minatar.gym"),
    r"Vizdoom": ("vizdoom", "vizdoom.gymnasium_wrapper"),
}
"""For a pattern of ids, the package to install and the module that registers them."""


def make(env_id: str, module_name: str, keywords: dict[str, Any]) -> Any:
    """Makes the environment with this id. `module_name` is the module that the user named, if any."""
    if module_name == "gym":
        return _make_with_gym(env_id, keywords)
    if _is_petting_zoo_id(env_id):
        return _make_with_petting_zoo(env_id, keywords)
    loaders = _register_more(env_id, search=not module_name)
    while not _is_in(gymnasium.registry, env_id):
        if "gym" in sys.modules and _is_in(_gym_ids(), env_id):
            return _make_with_gym(env_id, keywords)
        if next(loaders, None) is None:
            raise _not_found(env_id, module_name)
    return gymnasium.make(env_id, **keywords)


def _register_more(env_id: str, *, search: bool) -> Iterator[str]:
    """Imports, one at each step, the installed modules that may register this id. Yields their names."""
    for pattern, (_, module) in _KNOWN_PACKAGES.items():
        if re.match(pattern, env_id) and importlib.util.find_spec(module.partition(".")[0]):
            yield importlib.import_module(module).__name__
    # Gymnasium loaded these plugins by itself until 1.0, and packages still declare them.
    for plugin in importlib.metadata.entry_points(group="gymnasium.envs"):
        if _resembles(plugin.module, env_id):
            if callable(register := plugin.load()):
                register()
            yield plugin.module
    if not search:
        return
    for module, packages in importlib.metadata.packages_distributions().items():
        if module.isidentifier() and _resembles(module, env_id) and any(map(_is_built_on_gym, packages)):
            yield importlib.import_module(module).__name__
    # Atari's older ids, such as Pong-v4, do not show their package.
    for module in ["ale_py"] * env_id.endswith(("-v0", "-v4")) + ["gym"]:
        if importlib.util.find_spec(module):
            yield importlib.import_module(module).__name__


def _resembles(module: str, env_id: str) -> bool:
    """Whether an id begins with a module's name, as `MiniGrid-Empty-8x8-v0` and `highway-v0` do."""

    def essence(name: str) -> str:
        return re.sub(r"gymnasium|gym|envs?$|_", "", re.split(r"[-/.]", name.lower())[0])

    return len(stem := essence(module)) > 2 and essence(env_id).startswith(stem)


def _is_built_on_gym(package: str) -> bool:
    return any(each.lower().startswith("gym") for each in importlib.metadata.requires(package) or ())


def _is_in(ids: Any, env_id: str) -> bool:
    """An id without a version stands for its newest one."""
    return env_id in ids or any(each.startswith(f"{env_id}-v") for each in ids)


def _gym_ids() -> Any:
    registry = importlib.import_module("gym.envs").registry
    return registry if isinstance(registry, dict) else registry.env_specs  # gym 0.24 made it a dict.


def _is_petting_zoo_id(env_id: str) -> bool:
    """Its newer releases have a registry, with ids such as `classic/connect_four-v3`."""
    if "/" not in env_id or _is_in(gymnasium.registry, env_id) or not importlib.util.find_spec("pettingzoo"):
        return False
    zoo = importlib.import_module("pettingzoo")
    ids = *getattr(zoo, "parallel_registry", ()), *getattr(zoo, "aec_registry", ())
    return any(each.partition("/")[0] == env_id.partition("/")[0] for each in ids)


def _make_with_petting_zoo(env_id: str, keywords: dict[str, Any]) -> Any:
    """Takes the parallel form if there is one, since its agents act in one batch."""
    zoo = importlib.import_module("pettingzoo")
    try:
        return zoo.make("parallel" if _is_in(zoo.parallel_registry, env_id) else "aec", env_id, **keywords)
    except importlib.import_module("pettingzoo.env_registry.exceptions").PettingZooRegistryError as error:
        raise InputError(f"cannot make {env_id}: {error}") from error


def _make_with_gym(env_id: str, keywords: dict[str, Any]) -> Any:
    gym = importlib.import_module("gym")
    if not hasattr(gym.Env, "render_mode"):  # Up to gym 0.24, the mode was an argument of `render`.
        keywords = {key: value for key, value in keywords.items() if key != "render_mode"}
    try:
        return gym.make(env_id, **keywords)
    except gym.error.Error as error:
        raise InputError(f"cannot make {env_id}: {error}") from error


def _not_found(env_id: str, module_name: str) -> InputError:
    for pattern, (package, module) in _KNOWN_PACKAGES.items():
        if re.match(pattern, env_id) and not importlib.util.find_spec(module.partition(".")[0]):
            return InputError(f"cannot make {env_id}: its package is missing. Run: pip install {package}")
    cause = ""
    try:
        gymnasium.spec(env_id)
    except gymnasium.error.Error as error:  # Its message suggests the nearest id.
        cause = str(error).strip()
    if module_name or any(re.match(pattern, env_id) for pattern in _KNOWN_PACKAGES):
        return InputError(f"cannot make {env_id}: {cause}")
    advice = f"If a module registers it, put that module's name first, as in my_module:{env_id}"
    return InputError(f"cannot make {env_id}: {cause} {advice}")
