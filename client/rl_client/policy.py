"""One version of the actor, ready to run.

The weights are inputs of the ONNX graph, not constants in it. So the runtime is built once, a new version is
only a new `Policy` object, and a game in the middle of a call keeps the one it started with.
"""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, decompress
from rl_shared.replica import Floats

_MAX_GRAPH_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Policy:
    run: bytes
    version: int
    runtime: Any
    weights: dict[str, Floats]

    def __call__(self, observation: Array) -> Floats:
        """The parameters of the action distribution for one observation."""
        feed = {**self.weights, "observation": observation.astype(np.float32, copy=False)[np.newaxis]}
        outputs: Floats = self.runtime.run(None, feed)[0][0]
        return outputs


def load_runtime(graph: bytes) -> Any:
    # onnxruntime's wheels send telemetry unless this is set before the import, which is why that waits.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # No thread pool: its spinning would take cores from the game.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    model = decompress(graph, _MAX_GRAPH_BYTES)
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base.
        raise ProtocolError(
            f"onnxruntime {onnxruntime.__version__} cannot load the model: {error}"
        ) from error
