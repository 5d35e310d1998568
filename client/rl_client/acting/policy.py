"""One version of the actor, ready to run.

The weights are inputs of the ONNX graph, not constants in it. So the runtime is built once, a new version is
only a new `Policy` object, and a game in the middle of a call keeps the one it started with.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.spaces.layout import Spaces
from rl_shared.weights.replica import Floats

_EXTERNAL_DATA = re.compile(rb"(?:\x08|\x88[\x80-\xff]{0,8}[\x00-\x7f])location")
"""The protobuf string "location", however its length is written. By that key a tensor names a file, and some
releases of onnxruntime then read any file on this PC."""


@dataclass(frozen=True, eq=False)
class Policy:
    run: bytes
    version: int
    runtime: Any
    weights: dict[str, Floats]
    memory_size: int
    shared: bool = True
    """False for a detour's stand-in, whose score says little about the version."""

    def __call__(self, observation: Floats, memory: Floats) -> tuple[Floats, Floats]:
        """observation [1, width], memory [size] -> the action distribution's parameters, the next memory"""
        feed = {**self.weights, "observation": observation}
        if not self.memory_size:
            return self.runtime.run(None, feed)[0][0], memory
        outputs, remembered = self.runtime.run(None, feed | {"memory": memory[None]})
        return outputs[0], remembered[0]

    def try_out(self, spaces: Spaces) -> None:
        """So that a graph which does not fit its spaces fails here, and not in a game's call."""
        try:
            results = self(np.zeros((1, spaces.observations.width), "f4"), np.zeros(self.memory_size, "f4"))
            found = [(each.shape, each.dtype) for each in results]
        except Exception as error:  # onnxruntime's errors have no common base.
            raise ProtocolError(f"the server's model does not run: {error}") from error
        if found != [((size,), np.dtype("f4")) for size in (spaces.actions.outputs, self.memory_size)]:
            raise ProtocolError("the server's model does not fit its own spaces")


def load_runtime(model: bytes) -> Any:
    if _EXTERNAL_DATA.search(model):
        raise ProtocolError("the model names a file to read, and must hold all its data itself")
    # onnxruntime's wheels send telemetry unless this is set before the import, which is why that waits.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # No thread pool: its spinning would take cores from the game.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base.
        raise ProtocolError(
            f"onnxruntime {onnxruntime.__version__} cannot load the model: {error}"
        ) from error
