"""Runs one version of the actor with onnxruntime.

The weights are inputs of the ONNX graph, not constants in it. So the runtime is built once, a new version is
only a new `Policy` object, and a call in progress keeps the version that it started with.
"""

import os
import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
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
_MAX_BATCH_FLOATS = 1 << 19
"""A larger batch is run in parts, because onnxruntime keeps the memory that its largest call has needed."""
_REINSTALL = "pip install --force-reinstall onnxruntime"
_WINDOWS_ADVICE = (
    "Install the latest Microsoft Visual C++ Redistributable. If the game uses PyQt5, or another library "
    "that loads an older copy of that runtime, create the Client before importing it. Otherwise run: "
)


class _BoundCall:
    """A call for one observation, whose weights and buffers are bound once. One thread uses it at a time.

    Handing onnxruntime the weights anew takes longer than running a small model.
    """

    def __init__(self, runtime: Any, weights: dict[str, Floats], inputs: dict[str, Floats]) -> None:
        """`inputs` become its buffers."""
        from onnxruntime import OrtValue  # `load_runtime` has imported the package, with its telemetry off.

        self._run, self._binding = runtime.run_with_iobinding, runtime.io_binding()
        self._inputs = [each.data.cast("B") for each in inputs.values()]
        self._outputs = runtime.run(None, weights | inputs)
        as_value = OrtValue.ortvalue_from_numpy
        self._values = {name: as_value(array) for name, array in (weights | inputs).items()}
        for name, value in self._values.items():
            self._binding.bind_ortvalue_input(name, value)
        for port, array in zip(runtime.get_outputs(), self._outputs, strict=True):
            self._binding.bind_ortvalue_output(port.name, as_value(array))

    def __call__(self, observation: bytes, memory: bytes) -> tuple[Floats, bytes]:
        self._inputs[0][:] = observation
        if memory:
            self._inputs[1][:] = memory
        self._run(self._binding)
        return self._outputs[0][0].copy(), memory and self._outputs[1].tobytes()


@dataclass(frozen=True, eq=False)
class Policy:
    """One version's weights, with the runtime that runs them. Any thread may call it."""

    run: bytes
    version: int
    runtime: Any
    weights: dict[str, Floats]
    memory_size: int
    shared: bool = True
    """Whether the weights are from the shared stream. A detour's weights only approximate the version."""
    image_sizes: tuple[ImageSize, ...] = ()
    """The images that the runtime takes shrunk."""
    _idle_calls: list[_BoundCall] = field(default_factory=list, init=False, repr=False)

    def run_one(self, observation: bytes, memory: bytes) -> tuple[Floats, bytes]:
        """Runs the model on the float32 bytes of one observation and of one memory.

        Returns the action distribution's parameters [outputs] and the next memory.
        """
        try:
            call = self._idle_calls.pop()
        except IndexError:
            buffers = (np.frombuffer(each, np.float32)[None].copy() for each in (observation, memory))
            call = _BoundCall(self.runtime, self.weights, self._inputs(*buffers))
        result = call(observation, memory)
        self._idle_calls.append(call)
        return result

    def run_many(self, observations: Floats, memories: Floats) -> tuple[Floats, Floats]:
        """Does the same for [n, width] and [n, memory_size]. Returns [n, outputs] and [n, memory_size]."""
        rows = max(_MAX_BATCH_FLOATS // observations.shape[1], 1) if self._takes_batches else 1
        results = [
            self.runtime.run(
                None, self.weights | self._inputs(observations[i : i + rows], memories[i : i + rows])
            )
            for i in range(0, len(observations), rows)
        ]
        outputs, *next_memories = map(np.concatenate, zip(*results, strict=True))
        return outputs, next_memories[0] if self.memory_size else memories

    def validate(self, spaces: Spaces) -> None:
        """Runs the model once, so that a graph that does not fit its spaces fails before the game acts."""
        observation = np.concatenate([x.neutral() for x in spaces.observations.leaves], dtype=np.float32)
        try:
            results = self.run_many(observation[None], np.zeros((1, self.memory_size), "f4"))
            found = [(each.shape, each.dtype) for each in results]
        except Exception as error:  # onnxruntime's errors have no common base.
            raise ProtocolError(f"the server's model does not run: {error}") from error
        if found != [((1, size), np.dtype("f4")) for size in (spaces.actions.outputs, self.memory_size)]:
            raise ProtocolError("the server's model does not fit its own spaces")

    @cached_property
    def _takes_batches(self) -> bool:
        """Graphs of older servers, and of some custom models, take one observation."""
        return any(x.name == "observation" and x.shape[:1] != [1] for x in self.runtime.get_inputs())

    def _inputs(self, observations: Floats, memories: Floats) -> dict[str, Floats]:
        return {"observation": observations} | ({"memory": memories} if self.memory_size else {})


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
