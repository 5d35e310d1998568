"""Loads a policy's checkpoint and journal at startup, and refuses settings that conflict with them."""

import json
import logging
from dataclasses import dataclass, replace
from operator import attrgetter

from rl_server import config
from rl_server.config.settings import Settings
from rl_server.storage.backlog import Backlog, from_arrays
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.database import DamagedError
from rl_server.storage.journal import Journal, JournalState
from rl_shared.errors import InputError
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_RECORDED_PREFIXES = ("algo", "model.", "train.", "replay.", "stream.", "imitation.")
_FIXED_PREFIXES = ("algo", "model.", "train.normalise_returns", "stream.mode")
"""The stored state is only valid under these settings. Any other setting may change between starts."""
_LAYER_SETTINGS = "hidden", "memory", "memory_size", "memory_steps", "images", "embeddings", "custom"
_KEPT_BY_EACH_POLICY = "model.image_size"
_WHEN_ABSENT = {"model.critic_only": "[]"}
"""What a checkpoint that does not record a setting was trained with."""


@dataclass(frozen=True)
class StoredRun:
    """A run as it was found in the data folder. The thread that builds the run owns it."""

    checkpoint: Checkpoint
    spaces: Spaces
    """With images at the size that the model sees."""
    journal: JournalState | None
    """The same run's journal, at the checkpoint's version or later. If None, a new run must begin."""

    @property
    def checkpoint_is_current(self) -> bool:
        """Whether nothing was published after the checkpoint."""
        return self.journal is not None and self.journal.history.version == self.checkpoint.header.version

    def backlog(self) -> Backlog | None:
        """Returns the checkpoint's inbox, or None if the checkpoint is not known to be current."""
        if self.journal is None or not self.checkpoint_is_current:
            return None
        return from_arrays(self.checkpoint.arrays, self.spaces, self.journal.model.memory)


def recorded_settings(settings: Settings) -> dict[str, str]:
    """Returns the settings that a checkpoint records, as text by key."""
    values = {
        key: attrgetter(key)(settings) for key in config.declared() if key.startswith(_RECORDED_PREFIXES)
    }
    return {key: str(list(value) if type(value) is tuple else value) for key, value in values.items()}


def recover(files: PolicyFiles, checkpoint: Checkpoint, settings: Settings) -> StoredRun:
    """Returns the stored run, given its newest checkpoint."""
    _check_settings(checkpoint, settings)
    return StoredRun(checkpoint, stored_spaces(checkpoint, settings), _read_journal(files, checkpoint))


def stored_spaces(checkpoint: Checkpoint, settings: Settings) -> Spaces:
    """Returns them with images at the size that the model sees."""
    header = checkpoint.header
    spaces = Spaces.described(header.observation_space, header.action_space, header.real_time)
    return images.shrink(spaces, header.image_size, settings.model.images)


def require_same_layers(snapshot: Checkpoint, fork: str, settings: Settings) -> None:
    """Raises `InputError` unless a fork with these settings can take over the snapshot's weights."""
    own, stored = recorded_settings(settings), snapshot.header.settings
    keys = (f"model.{each}" for each in _LAYER_SETTINGS)
    if key := next((key for key in keys if stored.get(key, own[key]) != own[key]), None):
        problem = f"{key} is {own[key]} for {fork!r}, but {stored[key]} for {snapshot.header.policy!r}"
        raise InputError(f"{problem}. A fork may have other spaces, but must have the same layers")


def _read_journal(files: PolicyFiles, checkpoint: Checkpoint) -> JournalState | None:
    """Returns the journal with its training progress set to the checkpoint's, or None if unusable."""
    header, at_checkpoint = checkpoint.header, checkpoint.header.tally
    try:
        journal = Journal(files.journal).read()
        if journal.run.hex() != header.run or journal.history.version < header.version:
            raise DamagedError(f"the journal {files.journal} does not lead up to {checkpoint.path}")
    except DamagedError as error:
        _log.error("Policy %r: %s. Clients will have to download it again.", header.policy, error)
        return None
    if journal.history.version > header.version:
        versions = journal.history.version, header.version
        _log.warning("Policy %r: the learner goes back from version %d to %d.", header.policy, *versions)
    # Updates after the checkpoint are lost, so their steps no longer count as trained.
    trained = min(at_checkpoint.trained, journal.counters.trained)
    undone = journal.counters.undone + journal.counters.trained - trained
    cloned, reached = at_checkpoint.cloned, at_checkpoint.reached
    counters = replace(journal.counters, trained=trained, undone=undone, cloned=cloned, reached=reached)
    return journal._replace(counters=counters)


def _check_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    current = recorded_settings(settings)
    differences = [
        f"{key} is {current[key]} now, but was {stored}"
        for key, stored in (_WHEN_ABSENT | checkpoint.header.settings).items()
        if key.startswith(_FIXED_PREFIXES)
        and key != _KEPT_BY_EACH_POLICY
        and current.get(key, stored) != stored
    ]
    if differences:
        problem = f"the settings do not fit policy {checkpoint.header.policy!r} in {settings.data_dir}:"
        table = f"[policies.{json.dumps(checkpoint.header.policy, ensure_ascii=False)}]"
        advice = f"Set them back, for all or under {table}, or begin another run with another --data-dir."
        raise InputError("\n  ".join([problem, *differences]) + f"\n{advice}")
