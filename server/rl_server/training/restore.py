"""Loads stored weights into a new learner: an exported actor, or a whole checkpoint."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
import zstandard
from torch import Tensor

from rl_server.config.critic_only import actor_space
from rl_server.config.settings import Settings
from rl_server.storage.journal import JournalState
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun
from rl_server.training.algo.learner import Learner, require_same_shapes
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.embeddings import embedded_counts
from rl_server.training.model.onnx_export import check_graph
from rl_server.training.model.preprocessor import InputLayout

_log = logging.getLogger(__name__)


def with_stored_inputs(settings: Settings, source: StoredRun | SavedPolicy | None) -> Settings:
    """Turns `model.embeddings` off if stored weights read wide choices as one-hot, so that they fit."""
    if isinstance(source, StoredRun):
        names = {name.removeprefix("learner.module.") for name in source.checkpoint.arrays}
        spaces, bodies = source.spaces, ["actor.network.body", "critic.body"]
    elif source is not None:
        names = {*source.manifest.tensors}
        spaces, bodies = source.actor_spaces, ["network.body"]
    else:
        return settings
    counts = InputLayout.of(spaces.observations.starts(), settings.model.images).counts
    has_table, has_embeddings = (
        any(f"{body}.{tensor}" in names for body in bodies) for tensor in ("table", "embeddings.0.table")
    )
    if has_embeddings or not (has_table and embedded_counts(counts)):
        return settings
    return settings.model_copy(update={"model": settings.model.model_copy(update={"embeddings": False})})


def load_actor(learner: Learner, saved: SavedPolicy) -> None:
    """Loads an exported actor. The critic and the optimisers stay new."""
    # Only what the actor sees must match, so the critic's own fields may come and go.
    seen = actor_space(learner.spaces, learner.settings.model)
    if found := saved.actor_spaces.difference(seen, learner.spaces.action):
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
    if (
        not (state := learner.module.replay).steps and not state.warm_up
    ):  # Replay has only now been turned on.
        state.count_learned_otherwise(header.tally.trained + header.tally.cloned)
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
