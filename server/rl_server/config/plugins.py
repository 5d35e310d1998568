"""Imports the user's own code, which settings name as `module:function`."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_server.config.settings import Settings
from rl_shared.errors import InputError


def named(settings: Settings) -> dict[str, str]:
    """Returns the name of each callable that the settings give, for any policy, by its key."""
    names = {"model.custom": settings.model.custom, "on_update": settings.on_update}
    for policy, own in settings.policies.items():
        names |= {f"policies.{policy}.{key}": own.get(key) for key in ("model.custom", "on_update")}
    return {key: name for key, name in names.items() if name is not None}


def load(key: str, name: str | None) -> Callable[..., Any] | None:
    """Imports the callable `name`, if one is given. `key` is the setting that error messages refer to."""
    if name is None:
        return None
    # A console script does not look in the working folder, where a user's own module is.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"cannot load {key} = {name!r}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise InputError(f"{key} = {name!r} is a {type(found).__name__}, not a function or class")
    function: Callable[..., Any] = found
    return function
