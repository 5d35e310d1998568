"""Finds what an earlier start of the server left of a policy, and refuses settings that do not fit it."""

import logging
from dataclasses import dataclass, replace
from operator import attrgetter

from rl_server import config
from rl_server.config.settings import Settings
from rl_server.storage import checkpoints
from rl_server.storage.backlog import Backlog, from_arrays
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.journal import DamagedError, Journal, JournalState
from rl_shared.errors import InputError
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_RECORDED = ("algo", "model.", "train.", "stream.", "imitation.")
_BINDING = ("algo", "model.", "train.normalise_returns", "stream.mode")
"""These give the stored numbers their meaning. Any other setting may change between starts."""


@dataclass(frozen=True)
class StoredRun:
    checkpoint: Checkpoint
    spaces: Spaces
    journal: JournalState | None
    """Of the same run, at the checkpoint's version or a later one. Without it, a new run must begin."""

    @property
    def checkpoint_is_current(self) -> bool:
        """Whether nothing was published after the checkpoint."""
        return self.journal is not None and self.journal.history.version == self.checkpoint.header.version

    def backlog(self) -> Backlog | None:
        if self.journal is None or not self.checkpoint_is_current:
            return None
        return from_arrays(self.checkpoint.arrays, self.spaces, self.journal.model.memory)


def recorded_settings(settings: Settings) -> dict[str, str]:
    values = {key: attrgetter(key)(settings) for key in config.declared() if key.startswith(_RECORDED)}
    return {key: str(list(value) if type(value) is tuple else value) for key, value in values.items()}


def recover(files: PolicyFiles, settings: Settings) -> StoredRun | None:
    if (checkpoint := checkpoints.newest(files.checkpoints)) is None:
        return None
    _check_settings(checkpoint, settings)
    header = checkpoint.header
    spaces = Spaces.described(header.observation_space, header.action_space)
    return StoredRun(checkpoint, spaces, _read_journal(files, checkpoint))


def _read_journal(files: PolicyFiles, checkpoint: Checkpoint) -> JournalState | None:
    header, learned = checkpoint.header, checkpoint.header.tally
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
    # What the learner has forgotten no longer counts as trained.
    trained = min(learned.trained, journal.counters.trained)
    return journal._replace(
        counters=replace(journal.counters, trained=trained, cloned=learned.cloned, reached=learned.reached)
    )


def _check_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    now = recorded_settings(settings)
    differences = [
        f"{key} is {now[key]} now, but was {then}"
        for key, then in checkpoint.header.settings.items()
        if key.startswith(_BINDING) and now.get(key, then) != then
    ]
    if differences:
        complaint = f"the settings do not fit policy {checkpoint.header.policy!r} in {settings.data_dir}:"
        advice = "Set them back, or begin another run with another --data-dir."
        raise InputError("\n  ".join([complaint, *differences]) + f"\n{advice}")
