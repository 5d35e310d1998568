"""Loads stored weights into a new learner: an exported actor, a whole checkpoint, or a snapshot."""

import ast
import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rl_server.config.critic_only import actor_space
from rl_server.config.settings import FirstImageModelSettings, Settings
from rl_server.storage import snapshots
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.journal import JournalState
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun, stored_spaces
from rl_server.training.algo.learner import Learner, require_same_shapes
from rl_server.training.forking.transfer import Transfer
from rl_server.training.interface import Source
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.embeddings import embedded_counts
from rl_server.training.model.image_layers import is_grid
from rl_server.training.model.onnx_export import check_graph
from rl_server.training.model.preprocessor import InputLayout
from rl_shared.packing import decompress
from rl_shared.spaces.images import shrink
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

DEFAULT_IMAGE_SIZE = 84


def model_spaces(spaces: Spaces, settings: Settings, source: Source, *, is_custom: bool) -> Spaces:
    """Shrinks the game's large images. Stored weights keep the size that they were trained at.

    A user's module may be written for the game's own frames, so it gets those unless the setting is given.
    """
    model, size = settings.model, settings.model.image_size
    if size is None:
        size = 0 if is_custom else DEFAULT_IMAGE_SIZE
    if isinstance(source, Checkpoint):
        # A fork takes its origin's size, unless the origin has no image that this would concern.
        if source.header.image_size or shrink(stored_spaces(source, settings), size, model.images).image_size:
            size = source.header.image_size
    elif source is not None:
        size = (source.checkpoint.header if isinstance(source, StoredRun) else source.manifest).image_size
    return shrink(spaces, size, model.images)


def with_stored_inputs(settings: Settings, spaces: Spaces, source: Source) -> Settings:
    """Settles how the built-in model reads wide choices and images. Stored weights have the last word."""
    if isinstance(source, Checkpoint):
        source = StoredRun(source, stored_spaces(source, settings), None)
    model = settings.model
    # A grid with a mask of legal moves is a board, and pooling would hide how its pieces line up.
    pays_off = settings.train.replay != "off" and not spaces.game.has_mask_entry
    pool_grids = pays_off if model.pool_grids is None else model.pool_grids
    embeddings = model.embeddings
    if source is not None:
        layout, names = _stored_bodies(source, model.images)
        if "table" in names and "embeddings.0.table" not in names and embedded_counts(layout.counts):
            embeddings = False
        if any(name.startswith("convolutions.") for name in names):
            if any(is_grid(x.shape) for x in layout.images):
                pool_grids = any(name.endswith(".pooled.weight") for name in names)
            if not any(re.match(r"fields\.|convolutions\.\d+\.layers\.", name) for name in names):
                model = FirstImageModelSettings(**dict(model))
    model = model.model_copy(update={"embeddings": embeddings, "pool_grids": pool_grids})
    return settings.model_copy(update={"model": model})


def _stored_bodies(source: StoredRun | SavedPolicy, images: str) -> tuple[InputLayout, set[str]]:
    """Returns what the stored actor and critic read, and the names of the tensors within their bodies."""
    if isinstance(source, StoredRun):
        names, spaces = [*source.checkpoint.arrays], source.spaces
        bodies = ["learner.module.actor.network.body.", "learner.module.critic.body."]
    else:
        names, bodies = [*source.manifest.tensors], ["network.body."]
        spaces = shrink(source.actor_spaces, source.manifest.image_size, images)
    within = {name.removeprefix(body) for name in names for body in bodies if name.startswith(body)}
    return InputLayout.of(spaces.observations.starts(), images), within


def load_actor(learner: Learner, saved: SavedPolicy) -> None:
    """Loads an exported actor. The critic and the optimisers stay new."""
    # Only what the actor sees must match, so the critic's own fields may come and go.
    seen = actor_space(learner.spaces.full, learner.settings.model)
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
        learner.restore(section(stored.checkpoint, "learner."))
    state = learner.module.replay
    learned = header.tally.trained + header.tally.cloned
    if learned and not state.steps and not state.warm_up:  # Replay has only now been turned on.
        state.count_learned_otherwise(learned)
    if journal is None:
        return None
    try:
        check_graph(decompress((journal.model.shrunk or journal.model).graph), learner.module.actor)
    except ModelError:
        _log.warning("Policy %r: the model's code has changed, so a new run begins.", header.policy)
        return None
    return journal


def load_snapshot(learner: Learner, snapshot: Checkpoint) -> None:
    """Loads a snapshot's critics, and the actor that games played. The optimisers start afresh."""
    with _naming_file(snapshot.path):
        learner.restore(section(snapshot, "learner."))
    learner.module.inherit(section(snapshot, snapshots.PUBLISHED), snapshot.header.tally.trained)
    learner.sync_target_network()


def load_fork(learner: Learner, snapshot: Checkpoint) -> str:
    """Carries a snapshot of a policy with other spaces over. Returns what the actor has kept, for the log."""
    stored, settings = snapshot.header.settings, learner.settings
    critic_only = tuple(ast.literal_eval(stored.get("model.critic_only", "[]")))
    model = settings.model.model_copy(update={"critic_only": critic_only})
    settings = settings.model_copy(update={"algo": stored["algo"], "model": model})
    spaces = stored_spaces(snapshot, settings)
    origin = Learner(spaces, settings, learner.factory, torch.device("cpu"), learner.seed)
    load_snapshot(origin, snapshot)
    summary = Transfer(origin.module, spaces, learner.module, learner.spaces).run()
    learner.module.replay.load_state_dict(origin.module.replay.state_dict())
    return summary


def section(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    """Returns the checkpoint's arrays whose names start with `prefix`, without that prefix."""
    arrays = checkpoint.arrays.items()
    return {name.removeprefix(prefix): torch.from_numpy(a) for name, a in arrays if name.startswith(prefix)}


@contextlib.contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        advice = "Use the model that it was trained with, or start afresh with another --data-dir"
        raise ModelError(f"{path} does not fit the model: {error}. {advice}") from None
