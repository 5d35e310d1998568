"""Loads stored weights into a new learner: an exported actor, or a whole checkpoint."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
import zstandard
from torch import Tensor

from rl_server.storage.journal import JournalState
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun
from rl_server.training.algo.learner import Learner, require_same_shapes
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.onnx_export import check_graph

_log = logging.getLogger(__name__)


def load_actor(learner: Learner, saved: SavedPolicy) -> None:
    """Loads an exported actor. The critic and the optimisers stay new."""
    if found := saved.spaces.difference(learner.spaces.observation, learner.spaces.action):
        raise ModelError("{} is {!s} in this game, but {!s} in {}".format(*found, saved.path))
    weights = {
        name: torch.tensor(saved.weights[name]) for name in saved.manifest.tensors if name in saved.weights
    }
    with _naming_file(saved.path):
        require_same_shapes(weights, learner.module.actor.weights())
    learner.module.inherit(weights, saved.manifest.steps)


def load_checkpoint(learner: Learner, stored: StoredRun) -> JournalState | None:
    """Restores the learner. Returns the journal, unless it is lost or its graph no longer fits the model."""
    journal, header = stored.journal, stored.checkpoint.header
    with _naming_file(stored.checkpoint.path):
        learner.restore(section(stored, "learner."))
    if journal is None:
        return None
    try:
        check_graph(zstandard.decompress(journal.model.graph), learner.module.actor)
    except ModelError:
        _log.warning("Policy %r: the model's code has changed, so a new run begins.", header.policy)
        return None
    return journal


def section(stored: StoredRun, prefix: str) -> dict[str, Tensor]:
    """Returns the checkpoint's arrays whose names start with `prefix`, without that prefix."""
    arrays = stored.checkpoint.arrays.items()
    return {name.removeprefix(prefix): torch.from_numpy(a) for name, a in arrays if name.startswith(prefix)}


@contextlib.contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        advice = "Use the model that it was trained with, or start afresh with another --data-dir"
        raise ModelError(f"{path} does not fit the model: {error}. {advice}") from None
