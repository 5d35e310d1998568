"""Runs one version of the actor with onnxruntime.

The weights are inputs of the ONNX graph, not constants in it. So the runtime is built once, a new version is
only a new `Policy` object, and a call in progress keeps the version that it started with.
"""

import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_client.errors import InstallationError
from rl_shared.errors import ProtocolError
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.resizing import ImageSize
from rl_shared.weights.replica import Floats

_EXTERNAL_DATA = re.compile(rb"(?:\x08|\x88[\x80-\xff]{0,8}[\x00-\x7f])location")
"""Matches the protobuf string "location", with any encoding of its length.

A tensor uses that key to name an external data file, and some releases of onnxruntime will then read any file
on the machine.
"""
_REINSTALL = "pip install --force-reinstall onnxruntime"
_WINDOWS_ADVICE = (
    "Install the latest Microsoft Visual C++ Redistributable. If the game uses PyQt5, or another library "
    "that loads an older copy of that runtime, create the Client before importing it. Otherwise run: "
)


@dataclass(frozen=True, eq=False)
class Policy:
    """One version's weights, with the runtime that runs them. It is immutable, so any thread may call it."""

    run: bytes
    version: int
    runtime: Any
    weights: dict[str, Floats]
    memory_size: int
    shared: bool = True
    """Whether the weights are from the shared stream. A detour's weights only approximate the version."""
    image_sizes: tuple[ImageSize, ...] = ()
    """The images that the runtime takes shrunk."""

    def __call__(self, observation: Floats, memory: Floats) -> tuple[Floats, Floats]:
        """Runs the model on an observation [1, width] and a memory [memory_size].

        Returns the action distribution's parameters [outputs] and the next memory [memory_size].
        """
        feed = {**self.weights, "observation": observation}
        if not self.memory_size:
            return self.runtime.run(None, feed)[0][0], memory
        outputs, next_memory = self.runtime.run(None, feed | {"memory": memory[None]})
        return outputs[0], next_memory[0]

    def validate(self, spaces: Spaces) -> None:
        """Runs the model once, so that a graph that does not fit its spaces fails before the game acts."""
        observation = np.concatenate([x.neutral() for x in spaces.observations.leaves], dtype=np.float32)
        try:
            results = self(observation[None], np.zeros(self.memory_size, "f4"))
            found = [(each.shape, each.dtype) for each in results]
        except Exception as error:  # onnxruntime's errors have no common base.
            raise ProtocolError(f"the server's model does not run: {error}") from error
        if found != [((size,), np.dtype("f4")) for size in (spaces.actions.outputs, self.memory_size)]:
            raise ProtocolError("the server's model does not fit its own spaces")


def import_onnxruntime() -> Any:
    """Returns the onnxruntime module with its telemetry off, or raises `InstallationError`."""
    # onnxruntime's wheels send telemetry unless this is set before the import, so the import is deferred.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    except Exception as error:  # A damaged installation, or one built for another numpy, raises other types.
        is_windows = sys.platform == "win32" or "DLL" in str(error)
        raise InstallationError(
            f"onnxruntime does not load on this machine ({type(error).__name__}: {error}). "
            f"{_WINDOWS_ADVICE if is_windows else 'Run: '}{_REINSTALL}"
        ) from error
    return onnxruntime


def load_runtime(model: bytes) -> Any:
    """Builds a single-threaded onnxruntime session for an untrusted model, or raises `ProtocolError`."""
    if _EXTERNAL_DATA.search(model):
        raise ProtocolError("the model names a file to read, and must hold all its data itself")
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # A thread pool would spin while it waits, and take cores from the game.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base.
        raise ProtocolError(
            f"onnxruntime {onnxruntime.__version__} cannot load the model: {error}. "
            "If it is older than the server's, upgrade it"
        ) from error
