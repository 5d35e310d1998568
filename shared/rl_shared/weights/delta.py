"""Converts edits to bytes and back: a bit string, then one zstd frame if there are large dense edits.

docs/protocol.md gives the format, under "Edits".
"""

from collections.abc import Sequence

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import PlaneReader, compress, decompress, to_planes
from rl_shared.weights import entropy_code
from rl_shared.weights.edits import Dense, Edit, LowRank, Round
from rl_shared.weights.replica import TensorSpec, Words

_END, _LOW_RANK, _DENSE, _BULK, _ROUND = range(5)
_KIND_BITS, _RANK_BITS, _SHIFT_BITS = 3, 6, 5
_MIN_BULK_ELEMENTS = 8192
"""Dense edits this large use zstd, which on many non-zero values is as compact and far faster."""
_MAX_EDITS_PER_TENSOR = 4


def encode(edits: Sequence[Edit], specs: Sequence[TensorSpec]) -> bytes:
    writer, index_bits, bulk = entropy_code.Writer(), len(specs).bit_length(), []

    def begin(kind: int, tensor: int) -> None:
        writer.number(kind, _KIND_BITS)
        writer.number(tensor, index_bits)

    for edit in edits:
        if isinstance(edit, Round):
            begin(_ROUND, edit.tensor)
            writer.number(edit.shift, _SHIFT_BITS)
        elif isinstance(edit, LowRank):
            begin(_LOW_RANK, edit.tensor)
            writer.number(0 if edit.bias is None else edit.bias + 1, index_bits)
            writer.number(len(edit.multipliers) - 1, _RANK_BITS)
            writer.integers(edit.multipliers)
            sizes = _matrix_shape(specs[edit.tensor], edit.bias is not None)
            for size, used, factors in zip(
                sizes, (edit.rows, edit.columns), (edit.left, edit.right), strict=True
            ):
                writer.subset(np.bincount(used, minlength=size) > 0)
                writer.integers(factors)
        elif edit.values.size < _MIN_BULK_ELEMENTS:
            begin(_DENSE, edit.tensor)
            writer.integers(edit.values)
        else:
            begin(_BULK, edit.tensor)
            writer.number(shift := entropy_code.common_shift(edit.values), _SHIFT_BITS)
            # Zigzag encoding leaves the three high byte planes at zero for small numbers of either sign.
            bulk.append(((edit.values >> shift) << 1) ^ (edit.values >> 31))
    writer.number(_END, _KIND_BITS)
    return writer.finish() + (compress(to_planes(bulk)) if bulk else b"")


def decode(data: bytes, specs: Sequence[TensorSpec]) -> list[Edit]:
    """Decodes the edits of a delta, keyframe or detour. Raises `ProtocolError` if the data is malformed."""
    reader, index_bits = entropy_code.Reader(data), len(specs).bit_length()
    edits: list[Edit] = []
    bulk: list[tuple[Words, int]] = []
    counts = [0] * len(specs)
    while (kind := reader.number(_KIND_BITS)) != _END:
        tensor = reader.number(index_bits)
        if kind > _ROUND or tensor >= len(specs):
            raise ProtocolError(f"there is no edit of kind {kind} for tensor {tensor}")
        counts[tensor] += 1
        if counts[tensor] > _MAX_EDITS_PER_TENSOR:
            raise ProtocolError(f"a tensor may have at most {_MAX_EDITS_PER_TENSOR} edits at once")
        if kind == _ROUND:
            edits.append(Round(tensor, reader.number(_SHIFT_BITS)))
        elif kind == _LOW_RANK:
            edits.append(_read_low_rank(reader, specs, tensor, reader.number(index_bits) - 1))
        elif kind == _DENSE:
            edits.append(Dense(tensor, reader.integers(specs[tensor].size)))
        else:
            bulk.append((np.empty(specs[tensor].size, np.int32), reader.number(_SHIFT_BITS)))
            edits.append(Dense(tensor, bulk[-1][0]))
    rest = reader.rest()
    planes = PlaneReader(decompress(rest, sum(values.nbytes for values, _ in bulk)) if rest else b"")
    for values, shift in bulk:
        zigzag = planes.take(np.uint32, values.size)
        values[:] = ((zigzag >> 1) ^ -(zigzag & 1)).view(np.int32) << shift
    return edits


def _matrix_shape(spec: TensorSpec, has_bias: bool) -> tuple[int, int]:
    """Returns the height and width of a tensor as a matrix, in which a bias is one more column."""
    return spec.rows, spec.size // spec.rows + has_bias


def _read_low_rank(
    reader: entropy_code.Reader, specs: Sequence[TensorSpec], tensor: int, bias: int
) -> LowRank:
    spec = specs[tensor]
    if not spec.size or bias >= len(specs) or (bias >= 0 and specs[bias].shape != (spec.rows,)):
        raise ProtocolError("a low-rank edit needs a matrix, and a bias with one element for each row")
    rank = reader.number(_RANK_BITS) + 1
    multipliers, sides = reader.integers(rank), []
    for size in _matrix_shape(spec, bias >= 0):
        used = reader.subset(size)
        sides.append((used, reader.integers(rank * len(used)).reshape(rank, len(used))))
    return LowRank(tensor, bias if bias >= 0 else None, multipliers, *sides[0], *sides[1])
