"""Gives a new learner what was stored: an exported actor, or a whole checkpoint."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
import zstandard
from torch import Tensor

from rl_server.learning.bodies import ModelError
from rl_server.learning.export import check_graph
from rl_server.learning.learner import Learner, require_same_shapes
from rl_server.recovery import Past
from rl_server.storage.journal import Record
from rl_server.storage.policy_file import SavedPolicy
from rl_shared.layout import Spaces

_log = logging.getLogger(__name__)


def take_actor(learner: Learner, saved: SavedPolicy, spaces: Spaces) -> None:
    if found := saved.spaces.difference(spaces.observation, spaces.action):
        raise ModelError("{} is {!s} in this game, but {!s} in {}".format(*found, saved.path))
    weights = {
        name: torch.tensor(saved.weights[name]) for name in saved.manifest.tensors if name in saved.weights
    }
    with _fitting(saved.path):
        require_same_shapes(weights, learner.module.actor.weights())
    learner.module.inherit(weights, saved.manifest.steps)


def take_learner(learner: Learner, past: Past) -> Record | None:
    """Returns the past's record, if clients can go on with the model that it gave them."""
    record, heading = past.record, past.checkpoint.heading
    with _fitting(past.checkpoint.path):
        learner.restore(section(past, "learner."))
    if record is None:
        return None
    try:
        check_graph(zstandard.decompress(record.model.graph), learner.module.actor)
    except ModelError:
        _log.warning("Policy %r: the model's code has changed, so a new run begins.", heading.policy)
        return None
    return record


def section(past: Past, prefix: str) -> dict[str, Tensor]:
    arrays = past.checkpoint.arrays.items()
    return {name.removeprefix(prefix): torch.from_numpy(a) for name, a in arrays if name.startswith(prefix)}


@contextlib.contextmanager
def _fitting(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        advice = "Use the model that it was trained with, or start afresh with another --data-dir"
        raise ModelError(f"{path} does not fit the model: {error}. {advice}") from None
