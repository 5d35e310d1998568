"""A policy as one standalone ONNX file: the clients' graph, with a replica's weights inside it."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import zstandard
from google.protobuf.message import DecodeError

from rl_server.storage.data_folder import DataFolder, write_atomically
from rl_shared.errors import Error, InputError
from rl_shared.protocol.messages import Model
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.manifest import KEY, Manifest
from rl_shared.weights.replica import Floats, Replica


@dataclass(frozen=True)
class SavedPolicy:
    """An exported policy that has been read into memory. Any thread may read it."""

    path: Path
    manifest: Manifest
    spaces: Spaces
    weights: dict[str, Floats]
    data: bytes
    """The contents of the whole file."""


def write(path: Path, model: Model, replica: Replica, manifest: Manifest) -> None:
    """Writes the model's graph, with its weight inputs turned into initialisers that hold the replica."""
    standalone, weights = onnx.load_from_string(zstandard.decompress(model.graph)), replica.floats()
    graph = standalone.graph
    inputs = [port for port in graph.input if port.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)
    graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.helper.set_model_props(standalone, {KEY: manifest.dumps()})
    write_atomically(path, standalone.SerializeToString())


def read(path: Path) -> SavedPolicy:
    try:
        standalone = onnx.load_from_string(data := path.read_bytes())
        manifest = Manifest.find({entry.key: entry.value for entry in standalone.metadata_props})
        weights = {each.name: onnx.numpy_helper.to_array(each) for each in standalone.graph.initializer}
        spaces = Spaces.described(manifest.observation_space, manifest.action_space)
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
        raise InputError(f"policy {name!r} has no best version yet; play episodes with training=False")
    saved = read(files.best if best else files.latest)
    try:
        output.write_bytes(saved.data)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    return saved.manifest
