"""Lossy coding of pictures with JPEG, for a link that cannot carry them exactly.

Codecs usually spare their bits where an eye sees little: in colour, and in fine detail. A network has no such
weakness, and a small target may differ from its background by colour alone. So colour keeps its full
resolution, which WebP cannot do, and every frequency is quantised alike.

An upload's distinct frames are placed one below another, and coded as one image. A small frame coded alone
would spend much of its bytes on headers.
"""

import io
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from rl_shared.errors import ProtocolError
from rl_shared.packing import Array, PlaneReader
from rl_shared.rollouts import frame_stacks

_BLOCK = 8
"""Frames are padded to a multiple of this many rows, so that no JPEG block holds parts of two."""
_MAX_SIDE = 16_384
_MAX_CATEGORIES = 32
"""Frames with no more distinct values than this may be a map of classes, and compress well as they are."""
_COLOURS = {1: 1, 3: 3, 4: 3}
"""How many of a frame's channels JPEG codes, by their number. A fourth is alpha or depth, and stays exact."""
_MODES = {1: "L", 3: "RGB"}
_COARSEST_STEP, _QUALITY_PER_HALVING = 108, 20
"""The quantisation step at quality 0, and the rise in quality that halves it. At 95 it is 4."""
_START_OF_SCAN = b"\xff\xda"


def pack(column: Array, channels_last: bool, channels: int, quality: int) -> list[Array] | None:
    """Encodes observations [n, ...], whose frames have `channels` each, or returns None to stay exact."""
    moved = np.moveaxis(column, -1, -3) if channels_last else column
    height, width = moved.shape[-2:]
    stacking, planes = frame_stacks.unstack(moved.reshape(len(column), -1, height, width), may_be_last=False)
    channels = abs(stacking.shift) or channels  # The game's own stack may have merged frames and channels.
    if channels not in _COLOURS or max(_padded(height), width) > _MAX_SIDE:
        return None
    colours, rest = np.split(planes.reshape(-1, channels, height, width), [_COLOURS[channels]], axis=1)
    low, high = (0.0, 255.0) if colours.dtype == np.uint8 else (float(colours.min()), float(colours.max()))
    if not 0 < high - low < 1e9:
        return None
    if colours.dtype != np.uint8:
        colours = np.rint((colours.astype(np.float32) - low) * (255 / (high - low))).astype(np.uint8)
    if np.count_nonzero(Image.fromarray(colours.reshape(-1, width)).histogram()) <= _MAX_CATEGORIES:
        return None

    arrays = [np.array([stacking.shift, channels], np.int8), stacking.follows, np.array([low, high])]
    for start in range(0, len(colours), _frames_per_file(height)):
        data = _to_jpeg(colours[start : start + _frames_per_file(height)], quality)
        arrays += [np.array([len(data)], np.uint32), np.frombuffer(data, np.uint8)]
    return [*arrays, rest]


def unpack(
    reader: PlaneReader, count: int, shape: tuple[int, ...], dtype: np.dtype[Any], channels_last: bool
) -> Array:
    """Reads the arrays that `pack` made, and returns observations [count, *shape]."""
    moved = (*shape[:-3], shape[-1], *shape[-3:-1]) if channels_last else shape
    height, width = moved[-2:]
    shift, channels = reader.take(np.int8, 2).tolist()
    stacking = frame_stacks.Stacking(False, shift, reader.take(np.uint8, count) != 0)
    with np.errstate(all="ignore"):  # `invalid_reason` deals with values that are not finite.
        low, high = reader.take(np.float64, 2)
        levels = np.linspace(low, high, 256)
        levels = (levels if dtype.kind == "f" else np.rint(levels)).astype(dtype)

    def read(planes_shape: tuple[int, ...]) -> Array:
        if channels not in _COLOURS or planes_shape[0] % channels or _padded(height) > _MAX_SIDE:
            raise ProtocolError("the planes of a picture do not form frames")
        frames, coded = (
            np.empty((planes_shape[0] // channels, channels, height, width), dtype),
            _COLOURS[channels],
        )
        for start in range(0, len(frames), _frames_per_file(height)):
            part = frames[start : start + _frames_per_file(height), :coded]
            data = reader.take(np.uint8, int(reader.take(np.uint32, 1)[0])).tobytes()
            part[:] = levels[_from_jpeg(data, *part.shape)]
        frames[:, coded:] = reader.take(dtype, len(frames), channels - coded, height, width)
        return frames.reshape(planes_shape)

    depth = int(np.prod(moved[:-2]))
    column = frame_stacks.restack(stacking, (depth, height, width), dtype, read).reshape(count, *moved)
    return np.moveaxis(column, -3, -1) if channels_last else column


def _padded(height: int) -> int:
    return height + -height % _BLOCK


def _frames_per_file(height: int) -> int:
    return _MAX_SIDE // _padded(height)


def _to_jpeg(frames: Array, quality: int) -> bytes:
    """Encodes bytes [n, 1 or 3, height, width]."""
    _, channels, height, width = frames.shape
    padded = np.pad(frames, [(0, 0), (0, 0), (0, _padded(height) - height), (0, 0)], "edge")
    bands = [Image.fromarray(padded[:, band].reshape(-1, width)) for band in range(channels)]
    step = round(_COARSEST_STEP / 2 ** (quality / _QUALITY_PER_HALVING))
    Image.merge(_MODES[channels], bands).save(
        file := io.BytesIO(), "JPEG", qtables=[[step] * _BLOCK**2], subsampling="4:4:4"
    )
    return file.getvalue()


def _from_jpeg(data: bytes, count: int, channels: int, height: int, width: int) -> Array:
    # Decoding allocates whatever size the file declares, and passes over all of it once for each scan.
    mode, size = _MODES[channels], (width, count * _padded(height))
    try:
        image = JpegImageFile(io.BytesIO(data))
        if (image.mode, image.size, data.count(_START_OF_SCAN)) != (mode, size, 1):
            raise ProtocolError(f"a picture must be a JPEG file of {size[0]} x {size[1]} {mode}, in one scan")
        pixels = np.asarray(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise ProtocolError(f"damaged JPEG file: {error}") from error
    return np.moveaxis(pixels.reshape(count, -1, width, channels)[:, :height], -1, 1)
