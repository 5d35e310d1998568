"""Encodes the observations of an upload, leaf by leaf, and chooses the codec for each.

An image that is shrunk or lossy begins with a header that gives its size and quality. The decoder brings
every image to the size that the model sees, so it also reads clients that do not shrink, and demonstrations
that were recorded for a model of another size.
"""

import math

import numpy as np

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader
from rl_shared.rollouts import image_codec, picture_codec
from rl_shared.spaces import images
from rl_shared.spaces.layout import MIN_IMAGE_ELEMENTS, Leaf, ObservationLayout, can_shrink
from rl_shared.spaces.resizing import ImageSize

EXACT = 100
"""The quality of pictures that have lost nothing. Any lower one sets the step of `picture_codec`."""
_MARKER = bytes([0, 0, 2])
"""It stands where the lossless codec's arrays would begin, and those never begin so."""


def pack(records: Array, layout: ObservationLayout, quality: int) -> list[Array]:
    """Encodes records [n] as arrays."""
    columns = zip(layout.leaves, layout.fields, strict=True)
    return [part for leaf, name in columns for part in _pack_leaf(records[name], leaf, quality)]


def unpack(reader: PlaneReader, count: int, layout: ObservationLayout, max_bytes: int) -> tuple[Array, int]:
    """Returns records [count] and their lowest quality. At neither size may they take over `max_bytes`."""
    too_large = ProtocolError(f"the observations of an upload may take {max_bytes:,} bytes once unpacked")
    if count * layout.dtype.itemsize > max_bytes:
        raise too_large
    records, lowest = np.empty(count, layout.dtype), EXACT
    for leaf, name in zip(layout.leaves, layout.fields, strict=True):
        size, quality = _read_header(reader, leaf)
        shape = leaf.full_shape if size is None else size.applied_to(leaf.full_shape)
        if (max_bytes := max_bytes - count * math.prod(shape) * leaf.dtype.itemsize) < 0:
            raise too_large
        if size is not None and quality < EXACT:
            values = picture_codec.unpack(reader, count, shape, leaf.dtype, size.channels_last)
        else:
            values = image_codec.unpack(reader, count, leaf, shape).reshape(count, *shape)
        records[name] = images.at_size_of(leaf, values, size).reshape(count, leaf.size)
        lowest = min(lowest, quality)
    return records, lowest


def has_pictures(layout: ObservationLayout) -> bool:
    """Whether the quality can make any difference."""
    return any(_picture_size(leaf) for leaf in layout.leaves)


def _pack_leaf(column: Array, leaf: Leaf, quality: int) -> list[Array]:
    if quality < EXACT and (size := _picture_size(leaf)):
        channels = leaf.shape[-1 if size.channels_last else -3] if len(leaf.frame_shape) > 2 else 1
        if arrays := picture_codec.pack(
            column.reshape(-1, *leaf.shape), size.channels_last, channels, quality
        ):
            return [*_header(size, quality), *arrays]
    return [*(_header(leaf.shrunk_to, EXACT) if leaf.shrunk_to else ()), *image_codec.pack(column, leaf)]


def _picture_size(leaf: Leaf) -> ImageSize | None:
    """Returns None unless the leaf is a picture."""
    if leaf.shrunk_to is not None:
        return leaf.shrunk_to if leaf.shrunk_to.averaged else None
    is_last = images.channels_last(leaf)
    if is_last is None or leaf.size < MIN_IMAGE_ELEMENTS or not images.is_picture(leaf):
        return None
    height, width = leaf.shape[-3:-1] if is_last else leaf.shape[-2:]
    return ImageSize(0, is_last, height, width, averaged=True)


def _header(size: ImageSize, quality: int) -> list[Array]:
    fields = [size.channels_last, size.height, size.width, quality]
    return [np.frombuffer(_MARKER, np.uint8), np.array(fields, np.uint32)]


def _read_header(reader: PlaneReader, leaf: Leaf) -> tuple[ImageSize | None, int]:
    """Returns the size and the quality. Without a header they are None and `EXACT`."""
    if not (leaf.is_box and math.prod(leaf.full_shape) >= MIN_IMAGE_ELEMENTS and reader.skip_if(_MARKER)):
        return None, EXACT
    is_last, height, width, quality = reader.take(np.uint32, 4).tolist()
    size = ImageSize(0, bool(is_last), height, width, images.is_picture(leaf))
    if not can_shrink(leaf, size) or (leaf.shrunk_to or size).axes != size.axes or quality > EXACT:
        raise ProtocolError(f"the size or quality given for {leaf.name} is out of range")
    return size, quality
