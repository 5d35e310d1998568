import io
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from rl_shared.errors import ProtocolError
from rl_shared.packing import compress, decompress
from rl_shared.rollouts import fragment
from rl_shared.rollouts.joining import join_consecutive
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.resizing import resize
from tests.support import games
from tests.support.screens import SCREEN, screen

FRAMES = np.stack([screen(step, 40, 56) for step in range(15)])
GREY = FRAMES[..., 1]


def stacks(frames, axis):
    return np.stack([frames[step : step + 12] for step in range(4)], axis)


def with_observations(spaces, *columns, **fields):
    made = games.fragment(len(columns[0]) - 1, spaces, **fields)
    for name, column in zip(spaces.observations.fields, columns, strict=True):
        made.observations[name] = column.reshape(len(column), -1)
    return made


def sent(values, quality, low=0, high=255, name="screen"):
    """Returns the values as they arrive, the bytes that they took, and the quality that the server sees."""
    spaces = Spaces(Dict({name: Box(low, high, values.shape[1:], values.dtype)}), Discrete(2))
    data = fragment.encode([with_observations(spaces, values)], spaces, quality)
    (arrived,) = fragment.decode(data, spaces, 0)
    return arrived.observations["f0"].reshape(values.shape), len(data), arrived.quality


def error(one, other):
    return np.abs(one.astype(np.float64) - other).mean()


@pytest.mark.parametrize(
    "values",
    [
        FRAMES,
        FRAMES.transpose(0, 3, 1, 2),
        GREY,
        GREY[..., None],
        FRAMES[:, :37, :51],
        stacks(GREY, 1),
        stacks(GREY, -1),
        stacks(GREY, 1)[:, ::-1],
        stacks(FRAMES, 1),
        stacks(FRAMES, 3).reshape(12, 40, 56, 12),
        FRAMES.astype(np.int32),
    ],
    ids=lambda values: f"{values.shape[1:]} {values.dtype}",
)
def test_a_lower_quality_takes_fewer_bytes_and_loses_more(values):
    (exact, most, _), (good, fewer, quality), (poor, fewest, _) = (
        sent(values, each) for each in (100, 85, 5)
    )
    assert (exact == values).all()
    assert quality == 85
    assert most > 2 * fewer > 4 * fewest
    assert error(good, values) < min(6, error(poor, values))


def test_floats_keep_their_scale():
    values = (FRAMES / 127.5 - 1).astype(np.float32)
    arrived, size, _ = sent(values, 85, -1, 1)
    assert error(arrived, values) < 6 / 127.5
    assert size < 1.2 * sent(FRAMES, 85)[1]


def test_a_stacked_frame_is_coded_once():
    assert sent(stacks(FRAMES, 1), 85)[1] < 1.1 * sent(FRAMES, 85)[1]


def test_more_frames_than_one_file_holds_arrive_in_order():
    values = np.tile(GREY, (30, 1, 1))
    assert np.abs(sent(values, 85)[0] - values.astype(int)).mean((1, 2)).max() < 6


@pytest.mark.parametrize("blank_frames", [0, 2])
def test_a_fourth_channel_stays_exact(blank_frames):
    values = np.concatenate([FRAMES, GREY[:, ::-1, :, None]], axis=-1)
    values[:blank_frames] = 0
    arrived, _, quality = sent(values, 30)
    assert (quality, error(arrived[..., 3], values[..., 3])) == (30, 0)
    assert 0 < error(arrived[..., :3], values[..., :3]) < 10


@pytest.mark.parametrize(
    ("values", "space"),
    [
        (GREY, {"name": "depth"}),
        (GREY // 2, {"high": 127}),
        (GREY // 16 * 10, {}),
        (GREY.astype(np.float32) / 3, {"high": 100}),
        (GREY.astype(np.uint16) * 200, {"high": 65535}),
        (FRAMES[..., :2], {}),
        (GREY.astype(np.float32) / 255, {"high": 1}),
    ],
    ids=["a name", "bounds", "few values", "metres", "16 bits", "feature planes", "a table"],
)
def test_categories_and_depth_stay_exact_at_any_quality(values, space):
    arrived, _, quality = sent(values, 0, **space)
    assert (quality, error(arrived, values)) == (100, 0)


def test_images_of_any_size_arrive_at_the_models():
    frames, small = np.stack([screen(0), screen(1)]), images.shrink(SCREEN, 40)
    expected = resize(frames, small.image_sizes[0])
    from_full = fragment.encode([with_observations(SCREEN, frames)], SCREEN)
    from_small = fragment.encode([with_observations(small, expected)], small)
    for data in from_full, from_small:
        assert fragment.decode(data, small, 0)[0].observations.tobytes() == expected.tobytes()
    for other in SCREEN, images.shrink(SCREEN, 80):
        wanted = fragment.decode(from_full, other, 0)[0].observations["f0"]
        assert error(fragment.decode(from_small, other, 0)[0].observations["f0"], wanted) < 8


def test_lossy_fragments_of_an_episode_are_joined():
    spaces = Spaces(Box(0, 255, FRAMES.shape[1:], np.uint8), Discrete(2))
    pieces = with_observations(spaces, FRAMES[:8]), with_observations(spaces, FRAMES[7:], start=7)
    uploads = (
        fragment.encode([each], spaces, quality) for each, quality in zip(pieces, (100, 30), strict=True)
    )
    (joined,) = join_consecutive([(b"", fragment.decode(data, spaces, 0)[0]) for data in uploads])
    assert (joined.steps, joined.quality) == (14, 30)


def test_a_few_bytes_cannot_unpack_to_more_than_the_limit(monkeypatch):
    still = with_observations(SCREEN, np.stack([screen(0)] * 9))
    data, small = fragment.encode([still], SCREEN, 0), images.shrink(SCREEN, 16)
    monkeypatch.setattr(fragment, "MAX_BYTES", 8 * SCREEN.observations.dtype.itemsize)
    with pytest.raises(ProtocolError, match="once unpacked"):
        fragment.decode(data, small, 0)


def test_a_small_target_keeps_its_colour():
    frames = np.stack([screen(0)] * 2)
    frames[:, 50, 70] = 255, 0, 0
    assert np.abs(sent(frames, 85)[0][0, 50, 70].astype(int) - (255, 0, 0)).max() < 16


def test_noise_can_be_coded_at_the_highest_quality():
    frames = np.random.default_rng(0).integers(0, 256, (8, 120, 160, 3), np.uint8)
    assert 0 < error(sent(frames, 95)[0], frames) < 3


@pytest.mark.parametrize(
    ("mode", "size", "options", "message"),
    [
        ("RGB", (4000, 4000), {}, "JPEG file of 160 x 240 RGB, in one scan"),
        ("RGB", (160, 240), {"progressive": True}, "in one scan"),
        ("CMYK", (160, 240), {}, "RGB"),
        ("RGB", (160, 240), {"format": "PNG"}, "damaged JPEG file"),
    ],
)
def test_only_a_plain_jpeg_file_of_the_stated_size_is_decoded(mode, size, options, message, monkeypatch):
    planes = decompress(
        fragment.encode([with_observations(SCREEN, np.stack([screen(0)] * 2))], SCREEN, 50), 10**6
    )
    start = planes.index(b"\xff\xd8\xff")
    end = start + int.from_bytes(planes[start - 4 : start], "little")
    Image.new(mode, size).save(file := io.BytesIO(), **{"format": "JPEG"} | options)
    other = len(file.getvalue()).to_bytes(4, "little") + file.getvalue()
    monkeypatch.setattr(JpegImageFile, "load", None)
    with pytest.raises(ProtocolError, match=message):
        fragment.decode(compress(planes[: start - 4] + other + planes[end:]), SCREEN, 0)


def test_a_summary_has_each_fragments_place_and_rewards():
    pieces = [
        games.fragment(3, games.NESTED, 1, 2),
        games.fragment(5, games.NESTED, 2, 2, start=9, terminated=True),
    ]
    pieces[1] = replace(pieces[1], masks=np.ones((5, games.NESTED.actions.choices), bool))
    totals = [pytest.approx(each.rewards.sum(), abs=1e-5) for each in pieces]
    summaries = fragment.summaries(fragment.encode(pieces, games.NESTED), games.NESTED, 2)
    assert summaries == [(1, 0, 3, False, totals[0]), (2, 9, 5, True, totals[1])]
