"""Changes which observations an actor's ONNX graph takes, by putting new nodes in front of it."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import numpy as np
import onnx

from rl_shared.spaces.description import Path
from rl_shared.spaces.layout import Leaf, Spaces
from rl_shared.spaces.resizing import ImageSize, taps

_INPUT = "observation"


class _Prefix:
    """New first nodes for a graph. The thread that makes it owns it."""

    def __init__(self, graph: onnx.GraphProto, name: str) -> None:
        self._graph, self._name, self._names_used = graph, name, 0
        self._nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output. Each input is a name, or a constant's values."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(onnx.helper.make_node(operator, names, [output := self._new_name()], **attributes))
        return output

    def columns(self, start: int, count: int) -> str:
        """Adds a node that takes these elements of the new input."""
        return self.add("Slice", _INPUT, [start], [start + count], [1])

    def zeros(self, count: int) -> str:
        """Adds nodes that give `count` zeros for each row of the new input."""
        return self.add(
            "ConstantOfShape", self.add("Concat", self.add("Shape", _INPUT, end=1), [count], axis=0)
        )

    def attach(self, parts: list[str], width: int) -> None:
        """Gives the graph an input of `width` elements. The parts, end to end, stand in for the old one."""
        graph, joined = self._graph, self.add("Concat", *parts, axis=1)
        _rename_input(graph, joined)
        nodes = [*self._nodes, *graph.node]
        del graph.node[:]
        graph.node.extend(nodes)
        (port,) = (port for port in graph.input if port.name == _INPUT)
        port.type.tensor_type.shape.dim[1].dim_value = width

    def _constant(self, values: Any) -> str:
        name = self._new_name()
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def _new_name(self) -> str:
        self._names_used += 1
        return f"{self._name}.{self._names_used}"


def take_full_size(serialised: bytes, spaces: Spaces) -> bytes:
    """Given a graph for observations of `spaces`, returns one for the game's own frames, which it shrinks."""
    model, full = onnx.load_from_string(serialised), spaces.full.observations
    prefix, parts = _Prefix(model.graph, "shrink"), []
    for leaf, (whole, start) in zip(spaces.observations.leaves, full.starts(), strict=True):
        part = prefix.columns(start, whole.size)
        parts.append(part if leaf.shrunk_to is None else _shrink(prefix, part, leaf, leaf.shrunk_to))
    prefix.attach(parts, full.width)
    data: bytes = model.SerializeToString()
    return data


def leave_out(graph: onnx.GraphProto, spaces: Spaces, hidden: Collection[Path]) -> None:
    """Takes fields that the graph never reads out of its input. Zeros stand in for them."""
    prefix, parts, width = _Prefix(graph, "widen"), [], 0
    for is_hidden, leaves in groupby(spaces.observations.leaves, lambda leaf: leaf.path in hidden):
        size = sum(leaf.size for leaf in leaves)
        parts.append(prefix.zeros(size) if is_hidden else prefix.columns(width, size))
        width += 0 if is_hidden else size
    prefix.attach(parts, width)


def _shrink(prefix: _Prefix, flat: str, leaf: Leaf, size: ImageSize) -> str:
    """Adds nodes that compute what `resizing.resize` does."""
    add = prefix.add
    image = add("Reshape", flat, [-1, *leaf.full_shape])
    for axis in size.axes:
        indices, weights = taps(leaf.full_shape[axis], leaf.shape[axis])
        covered, over_taps = add("Gather", image, indices, axis=axis), [axis - 1]
        if size.averaged:
            weighted = add("Mul", covered, weights.reshape(*weights.shape, *[1] * (-1 - axis)))
            image = add("ReduceSum", weighted, over_taps, keepdims=0)
        else:
            high, low = (add(each, covered, over_taps, keepdims=0) for each in ("ReduceMax", "ReduceMin"))
            image = add("Where", add("GreaterOrEqual", high, add("Neg", low)), high, low)
    return add("Reshape", image if leaf.dtype.kind == "f" else add("Round", image), [-1, leaf.size])


def _rename_input(graph: onnx.GraphProto, name: str) -> None:
    for node in graph.node:
        node.input[:] = [name if each == _INPUT else each for each in node.input]
