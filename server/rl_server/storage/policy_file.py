"""A policy as one standalone ONNX file: the clients' graph, with a replica's weights inside it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from rl_server.storage import graph_inputs
from rl_server.storage.data_folder import DataFolder, write_atomically
from rl_shared.errors import Error, InputError
from rl_shared.packing import decompress
from rl_shared.protocol.messages import Model
from rl_shared.spaces import fields
from rl_shared.spaces.description import describe
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.manifest import KEY, Manifest
from rl_shared.weights.replica import Floats, Replica


@dataclass(frozen=True)
class SavedPolicy:
    """An exported policy that has been read into memory. Any thread may read it."""

    path: Path
    manifest: Manifest
    spaces: Spaces
    """Those that it was trained with, which include any fields of the critic alone."""
    weights: dict[str, Floats]
    data: bytes
    """The contents of the whole file."""

    @cached_property
    def actor_spaces(self) -> Spaces:
        """The spaces of what the actor sees, without any fields of the critic alone."""
        return Spaces.described(self.manifest.observation_space, self.manifest.action_space)


def write(path: Path, model: Model, replica: Replica, manifest: Manifest) -> None:
    write_atomically(path, serialised(model, replica.floats(), manifest))


def serialised(model: Model, weights: Mapping[str, Floats], manifest: Manifest) -> bytes:
    """Returns the model's graph, with its weight inputs turned into initialisers."""
    standalone = onnx.load_from_string(decompress(model.graph))
    graph = standalone.graph
    inputs = [port for port in graph.input if port.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)
    graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    if manifest.critic_only:
        manifest = _drop_critic_fields(graph, manifest)
    onnx.helper.set_model_props(standalone, {KEY: manifest.dumps()})
    data: bytes = standalone.SerializeToString()
    return data


def _drop_critic_fields(graph: onnx.GraphProto, manifest: Manifest) -> Manifest:
    """Narrows the graph's input to the fields that the actor reads, and returns the manifest that says so."""
    spaces = manifest.training_spaces()
    hidden = fields.find(spaces.game.observation, manifest.critic_only, "critic_only")
    graph_inputs.leave_out(graph, spaces, hidden)
    own = describe(fields.space_without(spaces.observation, hidden))
    return replace(manifest, observation_space=own, training_space=manifest.observation_space)


def read(path: Path) -> SavedPolicy:
    try:
        standalone = onnx.load_from_string(data := path.read_bytes())
        manifest = Manifest.find({entry.key: entry.value for entry in standalone.metadata_props})
        weights = {each.name: onnx.numpy_helper.to_array(each) for each in standalone.graph.initializer}
        spaces = manifest.training_spaces()
    except (OSError, DecodeError, ValueError, Error) as error:
        raise InputError(f"cannot read the policy {path}: {error}") from error
    return SavedPolicy(path, manifest, spaces, weights, data)


def export(folder: DataFolder, name: str | None, output: Path, *, best: bool) -> Manifest:
    """Copies a policy's latest or best ONNX file to `output`.

    This is safe while the server runs, because the server replaces its files atomically.
    """
    names = [read(path).manifest.policy for path in folder.stored_policies()]
    if not names:
        raise InputError(f"the data folder {folder.path} holds no policy; pass the server's --data-dir")
    if name is None:
        name = names[0] if len(names) == 1 else "default"
    if name not in names:
        raise InputError(
            f"there is no policy {name!r}; pass --policy with one of {', '.join(map(repr, names))}"
        )
    files = folder.policy(name)
    if best and not files.best.exists():
        raise InputError(
            f"policy {name!r} has no best version yet; play episodes with training=False, or with opponents"
        )
    saved = read(files.best if best else files.latest)
    try:
        output.write_bytes(saved.data)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    return saved.manifest
