"""Plays from a file that `rl-server export` wrote, with no server and no thread."""

import os
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_client.acting.policy import Policy, load_runtime
from rl_client.episode import Episode, EpisodeContext, generator
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.manifest import Manifest


class ExportedPolicy:
    def __init__(self, path: str | os.PathLike[str], *, seed: int | None = None) -> None:
        try:
            runtime = load_runtime(Path(path).expanduser().read_bytes())
            manifest = Manifest.find(runtime.get_modelmeta().custom_metadata_map)
            spaces = Spaces.described(manifest.observation_space, manifest.action_space)
        except (OSError, ValueError, Error) as error:
            raise InputError(f"cannot play from {path}: {error}") from error
        self._context = EpisodeContext(spaces, generator(seed))
        self._policy = Policy(b"", manifest.version, runtime, {}, manifest.memory)

    @property
    def observation_space(self) -> Space[Any]:
        return self._context.spaces.observation

    @property
    def action_space(self) -> Space[Any]:
        return self._context.spaces.action

    def episode(self, explore: bool = False) -> Episode:
        """Takes the likeliest action each time, or with `explore=True` samples as in training."""
        return Episode(0, self._context, lambda: self._policy, None, training=False, explore=explore)
