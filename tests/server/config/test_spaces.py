"""Tests how observation and action spaces are read from the text of a setting."""

import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given

from rl_server import config
from rl_shared.spaces.description import describe
from rl_shared.spaces.parse import parse_space
from tests.support.spaces import any_space

LARGEST = np.finfo(np.float32).max


def as_printed(description):
    """Removes the dtypes that Gymnasium does not print. It prints only those of Box spaces."""
    kept = {key: value for key, value in description.items() if key != "dtype" or "low" in description}
    return kept | {"spaces": [as_printed(part) for part in description.get("spaces", ())]}


@given(any_space)
def test_what_gymnasium_prints_is_read_back(space):
    assert as_printed(describe(parse_space(repr(space)))) == as_printed(describe(space))


def test_the_settings_pages_example_loads(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "settings.md").read_text()
    (tmp_path / "rl.toml").write_text(re.findall(r"(?s)```toml\n(.*?)```", page)[-1])
    assert config.load(tmp_path / "rl.toml").observation_space["units"] == Tuple(
        [Box(-np.inf, np.inf, (12,))] * 7
    )


@pytest.mark.parametrize(
    ("text", "space"),
    [
        (
            "Box([-4.8 -inf], [4.8  inf], (2,), float32)",
            Box(np.float32([-4.8, -np.inf]), np.float32([4.8, np.inf])),
        ),
        ("gym.spaces.Box(low=-np.inf, high=float('inf'), shape=(2*3, 5-1))", Box(-np.inf, np.inf, (6, 4))),
        ("Box(0, 255, [84, 84], dtype='uint8')", Box(0, 255, (84, 84), np.uint8)),
        (
            "Box(np.array([0, -1]), [1e0, 2_0.], dtype=float)",
            Box(np.r_[0.0, -1], np.r_[1.0, 20], dtype=float),
        ),
        ("MultiDiscrete([2] * 9 + [(3+1)*2])", MultiDiscrete([2] * 9 + [8])),
        ("MultiDiscrete([[2 3]\n [4 5]], dtype=int16)", MultiDiscrete([[2, 3], [4, 5]], np.int16)),
        ("Tuple([Discrete(5, start=-2)] * 2)", Tuple([Discrete(5, start=-2)] * 2)),
        ("Tuple((Discrete(2), MultiBinary(3),))", Tuple([Discrete(2), MultiBinary(3)])),
        ("Box(-3.4028235e+38, [3.4028235e+38], (1,), float32)", Box(-LARGEST, LARGEST, (1,))),
        ("Tuple(Discrete(2))", Tuple([Discrete(2)])),
        ("Dict(b=Discrete(2),  # a comment\n a=Tuple())", Dict(b=Discrete(2), a=Tuple([]))),
        ('Dict({"a # b": Discrete(2), 7: Dict()})', Dict([("a # b", Discrete(2)), (7, Dict())])),
    ],
)
def test_what_people_write_in_python_is_read(text, space):
    assert describe(parse_space(text)) == describe(space)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Discret(2)", "did you mean Discrete"),
        ("Discrete(ACTIONS)", "write out its value"),
        ("__import__('os').getpid()", "is not known here"),
        ("Discrete", "needs its arguments"),
        ("Discrete(2", "bracket missing"),
        ("Discrete(2))", "did not expect"),
        ("Discrete(10 -1)", "comma missing"),
        ("MultiDiscrete([2, 3 4])", "comma missing"),
        ("Discrete(0)", "positive"),
        ("Box(0, 1, (4))", r"like \(4,\)"),
        ("Box(1, 0, (4,))", "low"),
        ("Box([0 0 ... 0], 1)", "numpy left out"),
        ("Box(0, 1, (100000, 100000, 100000))", "at most 8,000,000"),
        ("MultiDiscrete([[2] * 100000] * 100000)", "at most 8,000,000"),
        ("Tuple([[]] * 100000000000)", "at most 8,000,000"),
        ("Tuple(" * 5000, "nested at most"),
        ("-" * 5000 + "1", "did not expect"),
        ("Dict(a=Discrete(2), a=Discrete(3))", "given twice"),
        ("Tuple([Discrete(2)] * 3, Discrete(5))", "Space"),
        ("[4]", "supported spaces"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_its_cause(text, message):
    with pytest.raises(config.SettingsError, match=f"(?s)^the settings.*action_space = .*--set.*{message}"):
        config.load(assignments=[f"action_space={text}"])
