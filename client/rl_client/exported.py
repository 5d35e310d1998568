"""Plays with a policy file that `rl-server export` wrote. It needs no server and starts no thread."""

import os
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_client.acting.policy import Policy, import_onnxruntime, load_runtime
from rl_client.episode import Episode, EpisodeContext, make_rng
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.manifest import Manifest


class ExportedPolicy:
    """A trained policy loaded from a file, for shipping in a game. It never connects to a server or learns.

    Any thread may use it.
    """

    def __init__(self, path: str | os.PathLike[str], *, seed: int | None = None) -> None:
        """Loads an ONNX file that `rl-server export` wrote, or raises `InputError` if that fails.

        `seed` seeds the sampling of actions in episodes that have `explore=True`.
        """
        import_onnxruntime()  # A broken installation is not the file's fault.
        try:
            runtime = load_runtime(Path(path).expanduser().read_bytes())
            manifest = Manifest.find(runtime.get_modelmeta().custom_metadata_map)
            spaces = Spaces.described(manifest.observation_space, manifest.action_space)
        except (OSError, ValueError, Error) as error:
            raise InputError(f"cannot play from {path}: {error}") from error
        self._context = EpisodeContext(spaces, make_rng(seed))
        self._policy = Policy(b"", manifest.version, runtime, {}, manifest.memory)

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space that the policy was trained with."""
        return self._context.spaces.observation

    @property
    def action_space(self) -> Space[Any]:
        """The action space that the policy was trained with."""
        return self._context.spaces.action

    def episode(self, explore: bool = False) -> Episode:
        """Starts an episode for one agent. Many episodes may be open at once.

        It takes the likeliest action at each step. With `explore=True` it samples actions, as in training.
        """
        return Episode(0, self._context, lambda: self._policy, None, training=False, explore=explore)
