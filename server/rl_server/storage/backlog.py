"""Stores the inbox's fragments as checkpoint arrays, because they may have taken hours to play."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rl_shared.packing import Array
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces

_MAX_CHUNK_BYTES = fragment.MAX_BYTES // 3


class Backlog(NamedTuple):
    """A snapshot of the fragments in the inbox. Any thread may read it."""

    fragments: tuple[tuple[bytes, Fragment], ...] = ()
    """Each fragment with the id of the client that sent it."""
    batch: int = 0
    """How many of the first fresh fragments belong to an update that a shutdown interrupted."""
    late: int = 0
    """How many late fragments come before the fresh ones."""


def to_arrays(backlog: Backlog, spaces: Spaces) -> dict[str, Array]:
    """Encodes the fragments in the format of uploads, as the `queue.*` arrays of a checkpoint."""
    chunks = [fragment.encode(each, spaces) for each in _chunks([piece for _, piece in backlog.fragments])]
    return {
        "queue.senders": np.frombuffer(b"".join(sender for sender, _ in backlog.fragments), np.uint8),
        "queue.data": np.frombuffer(b"".join(chunks), np.uint8),
        "queue.sizes": np.array([len(chunk) for chunk in chunks], np.int64),
        "queue.batch": np.array(backlog.batch),
        "queue.late": np.array(backlog.late),
    }


def from_arrays(arrays: Mapping[str, Array], spaces: Spaces, memory_size: int) -> Backlog:
    """Decodes the arrays that `to_arrays` made."""
    chunks = np.split(arrays["queue.data"], arrays["queue.sizes"].cumsum())
    pieces = [piece for chunk in chunks for piece in fragment.decode(chunk.tobytes(), spaces, memory_size)]
    senders = (row.tobytes() for row in arrays["queue.senders"].reshape(-1, 16))
    counts = int(arrays["queue.batch"]), int(arrays.get("queue.late", 0))
    return Backlog(tuple(zip(senders, pieces, strict=True)), *counts)


def _chunks(pieces: Sequence[Fragment]) -> Iterator[list[Fragment]]:
    """Splits the fragments into groups that each stay within the limits of one upload."""
    chunk: list[Fragment] = []
    steps = chunk_bytes = 0
    for piece in pieces:
        piece_bytes = piece.nbytes
        if chunk and (
            steps + piece.steps > fragment.MAX_STEPS or chunk_bytes + piece_bytes > _MAX_CHUNK_BYTES
        ):
            yield chunk
            chunk, steps, chunk_bytes = [], 0, 0
        chunk.append(piece)
        steps, chunk_bytes = steps + piece.steps, chunk_bytes + piece_bytes
    yield chunk
