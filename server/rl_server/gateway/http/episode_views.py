"""Turns a stored episode's steps into what the dashboard shows: series of numbers, and pictures."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from rl_server.gateway.http import schemas
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces import images
from rl_shared.spaces.description import subscript
from rl_shared.spaces.layout import Leaf, Spaces

_MAX_SERIES, _MAX_IMAGES, _MAX_TILES = 24, 4, 8
_QUALITY, _MAX_WEBP_SIDE = 85, 16_383


class Window:
    """The steps of some fragments from `start` to before `end`. The thread that makes it owns it."""

    def __init__(self, fragments: Sequence[Fragment], start: int, end: int) -> None:
        steps = np.concatenate([np.arange(each.start, each.start + each.steps) for each in fragments])
        self._fragments, self._inside = fragments, (start <= steps) & (steps < end)
        self.steps = steps[self._inside]

    def column(self, name: str) -> Array:
        """Returns a field of the fragments, with one row for each step."""
        return self.pick(np.concatenate([getattr(each, name)[: each.steps] for each in self._fragments]))

    def pick(self, of_all_steps: Array) -> Array:
        picked: Array = of_all_steps[self._inside]
        return picked


class _Field(NamedTuple):
    """A leaf of the game's observation. Of frames that the client has stacked, only the newest is shown."""

    leaf: Leaf
    key: str
    channels_last: bool | None

    def values(self, records: Array) -> Array:
        stacked = records[self.key]
        return stacked[:, stacked.shape[1] - self.leaf.size :].reshape(len(records), *self.leaf.shape)


class EpisodeViews:
    """How one policy's steps are shown. It is immutable, so any thread may use it."""

    def __init__(self, spaces: Spaces, images_setting: str) -> None:
        layout, self._actions = spaces.observations, spaces.actions
        fields = [
            _Field(spaces.source_of(leaf)[1], key, images.channels_last(leaf, images_setting))
            for leaf, key in zip(layout.leaves, layout.fields, strict=True)
            if not spaces.source_of(leaf)[0]
        ]
        self._images = [each for each in fields if each.channels_last is not None][:_MAX_IMAGES]
        self._others = [each for each in fields if each.channels_last is None]

    @property
    def image_names(self) -> list[str]:
        return [each.leaf.name for each in self._images]

    def steps(self, window: Window, values: Array) -> schemas.Steps:
        records, samples = window.column("observations"), window.column("actions")
        # A sample has the choices of all branches first, and then the numbers.
        leaves = sorted(self._actions.leaves, key=lambda leaf: leaf.is_box)
        actions = zip(leaves, np.hsplit(samples, np.cumsum([leaf.size for leaf in leaves])), strict=False)
        return schemas.Steps(
            steps=window.steps.tolist(),
            rewards=_rounded(window.column("rewards")),
            values=_rounded(window.pick(values)),
            actions=_series((leaf, each.reshape(len(each), *leaf.shape)) for leaf, each in actions),
            fields=_series((each.leaf, each.values(records)) for each in self._others),
        )

    def frames(self, window: Window, image: int, *, exact: bool) -> bytes:
        """Returns a WebP file with one frame below another. Raises `ValueError` if that is too large."""
        field = self._images[image]
        frames = field.values(window.column("observations"))
        frames = np.moveaxis(frames, -1, -3) if field.channels_last else frames
        channels = frames.shape[-3] if frames.ndim > 3 else 1
        planes = _as_bytes(frames.reshape(len(frames), -1, *frames.shape[-2:]), field.leaf)
        is_picture = images.is_picture(field.leaf)
        is_colour = is_picture and (channels == 3 or (channels == 4 and _has_alpha(planes)))
        pixels = np.moveaxis(planes[:, -channels:][:, :3], 1, -1) if is_colour else _side_by_side(planes)
        pixels = pixels.reshape(-1, *pixels.shape[2:])
        if max(pixels.shape) > _MAX_WEBP_SIDE:
            raise ValueError(f"the frames come to more than {_MAX_WEBP_SIDE:,} pixels on a side")
        is_lossless = exact or not is_picture
        Image.fromarray(pixels).save(file := io.BytesIO(), "WEBP", lossless=is_lossless, quality=_QUALITY)
        return file.getvalue()


def _has_alpha(planes: Array) -> bool:
    """A screen capture's fourth channel is the same everywhere, and the fourth frame of a stack is not."""
    return bool((planes[:, -1] == planes[0, -1, 0, 0]).all())


def _side_by_side(planes: Array) -> Array:
    """Lays the planes [n, planes, height, width] in a row of grey tiles, with a line between them."""
    tiles = np.pad(planes[:, :_MAX_TILES], [(0, 0), (0, 0), (0, 0), (1, 0)], constant_values=128)
    return np.concatenate(list(tiles.swapaxes(0, 1)), axis=-1)[..., 1:]


def _as_bytes(planes: Array, leaf: Leaf) -> Array:
    """A picture's bounds are black and white. Any other image is stretched over the values that it has."""
    low, high = (leaf.space.low, leaf.space.high) if images.is_picture(leaf) else (planes, planes)
    lowest, highest = float(low.min()), float(high.max())
    scaled = (planes.astype(np.float64) - lowest) * (255 / ((highest - lowest) or 1))
    return np.asarray(np.rint(scaled).clip(0, 255), np.uint8)


def _series(columns: Iterator[tuple[Leaf, Array]]) -> dict[str, list[float | None]]:
    """Names each element of each leaf, up to a limit. A choice is given as the game's own value."""

    def elements() -> Iterator[tuple[str, list[float | None]]]:
        for leaf, values in columns:
            first = np.broadcast_to(getattr(leaf.space, "start", 0), values.shape[1:]).astype(np.float64)
            for index in np.ndindex(first.shape):
                column = values[(slice(None), *index)] + first[index]
                yield leaf.name + subscript(index), _rounded(column) if leaf.is_box else column.tolist()

    return dict(islice(elements(), _MAX_SERIES))


def _rounded(values: Array) -> list[float | None]:
    return [float(f"{each:.5g}") if np.isfinite(each) else None for each in values.tolist()]
