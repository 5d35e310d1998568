"""Plays with a policy file that `rl-server export` wrote. It needs no server and starts no thread."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_client import batch
from rl_client.acting.context import EpisodeContext, make_rng
from rl_client.acting.invalid import InvalidValues, Mode
from rl_client.acting.policy import Policy, import_onnxruntime, load_runtime
from rl_client.episode import Episode
from rl_client.episodes import Episodes
from rl_client.match import Side
from rl_client.pace import Pace
from rl_shared.errors import Error, InputError
from rl_shared.spaces import fields
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.manifest import Manifest


class ExportedPolicy:
    """A trained policy loaded from a file, for shipping in a game. It never connects to a server or learns.

    Any thread may use it.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, seed: int | None = None, invalid: Mode = "raise"
    ) -> None:
        """Loads an ONNX file that `rl-server export` wrote, or raises `InputError` if that fails.

        `seed` seeds the sampling of actions in episodes that have `explore=True`. `invalid` is as for
        `Client`.
        """
        import_onnxruntime()  # A broken installation is not the file's fault.
        try:
            runtime = load_runtime(Path(path).expanduser().read_bytes())
            manifest = Manifest.find(runtime.get_modelmeta().custom_metadata_map)
            trained = manifest.training_spaces()
            whole = trained.game.observation
            hidden = fields.find(whole, manifest.critic_only, "critic_only")
            spaces = Spaces(fields.space_without(whole, hidden), trained.action).with_real_time(
                trained.real_time
            )
        except (OSError, ValueError, Error) as error:
            raise InputError(f"cannot play from {path}: {error}") from error
        # The game that trained it may go on passing the critic's fields.
        select = partial(fields.value_without, space=whole, paths=hidden) if hidden else None
        self._context = EpisodeContext(spaces, make_rng(seed), InvalidValues(invalid), select)
        self._trained = trained
        policy = self._policy = Policy(b"", manifest.version, runtime, {}, manifest.memory)
        self._episodes = Episodes(self._context, lambda: policy)

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space that the policy was trained with, less any fields of the critic alone."""
        return self._context.spaces.game.observation

    @property
    def action_space(self) -> Space[Any]:
        """The action space that the policy was trained with."""
        return self._context.spaces.action

    def pace(self) -> Pace:
        """Starts a steady beat at the `fps` that the policy was trained at. Without one, it never waits."""
        real_time = self._trained.real_time
        return Pace(real_time.fps if real_time else None)

    def episode(self, explore: bool = False) -> Episode:
        """Starts an episode for one agent. Many episodes may be open at once.

        It takes the likeliest action at each step. With `explore=True` it samples actions, as in training.
        """
        return self._episodes.start(Side(training=False, explore=explore))

    def act_batch(self, episodes: Iterable[Episode], observations: object, masks: object = None) -> list[Any]:
        """Returns an action for each of these episodes, as `Client.act_batch` does."""
        return batch.act_batch(self._context, episodes, observations, masks)
