"""Finds what an earlier start of the server left of a policy, and refuses settings that do not fit it."""

import logging
from dataclasses import dataclass, replace
from operator import attrgetter

from rl_server import config
from rl_server.config.settings import Settings
from rl_server.runs.inbox import Backlog
from rl_server.storage import checkpoints
from rl_server.storage.backlog import from_arrays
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
    record: JournalState | None
    """Of the same run, at the checkpoint's version or a later one. Without it, a new run must begin."""

    @property
    def checkpoint_is_current(self) -> bool:
        """Whether nothing was published after the checkpoint."""
        return self.record is not None and self.record.history.version == self.checkpoint.header.version

    def backlog(self) -> Backlog | None:
        if self.record is None or not self.checkpoint_is_current:
            return None
        return from_arrays(self.checkpoint.arrays, self.spaces, self.record.model.memory)


def recorded(settings: Settings) -> dict[str, str]:
    values = {key: attrgetter(key)(settings) for key in config.declared() if key.startswith(_RECORDED)}
    return {key: str(list(value) if type(value) is tuple else value) for key, value in values.items()}


def recover(files: PolicyFiles, settings: Settings) -> StoredRun | None:
    if (checkpoint := checkpoints.newest(files.checkpoints)) is None:
        return None
    _check_settings(checkpoint, settings)
    header = checkpoint.header
    spaces = Spaces.described(header.observation_space, header.action_space)
    return StoredRun(checkpoint, spaces, _record(files, checkpoint))


def _record(files: PolicyFiles, checkpoint: Checkpoint) -> JournalState | None:
    header, learned = checkpoint.header, checkpoint.header.tally
    try:
        record = Journal(files.journal).read()
        if record.run.hex() != header.run or record.history.version < header.version:
            raise DamagedError(f"the journal {files.journal} does not lead up to {checkpoint.path}")
    except DamagedError as error:
        _log.error("Policy %r: %s. Clients will have to download it again.", header.policy, error)
        return None
    if record.history.version > header.version:
        versions = record.history.version, header.version
        _log.warning("Policy %r: the learner goes back from version %d to %d.", header.policy, *versions)
    # What the learner has forgotten no longer counts as trained.
    trained = min(learned.trained, record.tally.trained)
    return record._replace(
        tally=replace(record.tally, trained=trained, cloned=learned.cloned, reached=learned.reached)
    )


def _check_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    now = recorded(settings)
    differences = [
        f"{key} is {now[key]} now, but was {then}"
        for key, then in checkpoint.header.settings.items()
        if key.startswith(_BINDING) and now.get(key, then) != then
    ]
    if differences:
        complaint = f"the settings do not fit policy {checkpoint.header.policy!r} in {settings.data_dir}:"
        advice = "Set them back, or begin another run with another --data-dir."
        raise InputError("\n  ".join([complaint, *differences]) + f"\n{advice}")
