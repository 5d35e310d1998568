import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client import InputError
from rl_client.acting.inputs import Inputs, split
from rl_client.acting.stacking import Stacker
from rl_shared.errors import ProtocolError
from rl_shared.spaces.images import channels_last
from rl_shared.spaces.layout import Spaces, assemble, leaves
from rl_shared.spaces.real_time import RealTime
from tests.support.games import EVERYTHING


def stacked(space, values):
    """A slow transcription: each leaf's values, oldest first, along a new first axis."""
    columns = zip(*(split(space, each, "") for each in values), strict=True)
    by_path = {leaf.path: np.stack(column) for leaf, column in zip(leaves(space, ""), columns, strict=True)}
    return assemble(space, by_path.__getitem__)


@pytest.mark.parametrize(
    "space", [EVERYTHING, Tuple([EVERYTHING, Discrete(2)]), Discrete(300, start=5)], ids=type
)
def test_a_stacked_record_is_that_of_the_latest_values_in_the_stacked_space(space):
    game = Spaces(space, EVERYTHING)
    spaces, checks = game.with_real_time(RealTime(3, 2)), Inputs(game)
    space.seed(0)
    EVERYTHING.seed(1)
    frames, actions = [space.sample() for _ in range(5)], [EVERYTHING.sample() for _ in range(4)]
    stacker = Stacker(spaces)
    record = stacker.first(checks.observation(frames[0]))
    for action, frame in zip(actions, frames[1:], strict=True):
        taken = b"".join(each.tobytes() for each in checks.action(action))
        record = stacker.next(record, taken, checks.observation(frame))
    seen, done = stacked(space, frames[-3:]), stacked(EVERYTHING, actions[-2:])
    if isinstance(space, Tuple):
        expected = *seen, done
    else:
        expected = (seen if isinstance(space, Dict) else {"observation": seen}) | {"previous_actions": done}
    assert record == Inputs(spaces).observation(expected)
    assert Spaces.described(*spaces.descriptions, spaces.real_time).game.descriptions == game.descriptions


def test_only_the_newest_mask_is_kept():
    game = Spaces(Dict(action_mask=MultiBinary(3), x=Box(0, 1, (2,))), Discrete(3))
    spaces = game.with_real_time(RealTime(4))
    assert spaces.observation == Dict(action_mask=MultiBinary(3), x=Box(0, 1, (4, 2)))


@pytest.mark.parametrize(
    ("shape", "is_last"), [((20,), None), ((10, 40), None), ((16, 16), False), ((9, 9, 3), True)]
)
def test_stacking_neither_makes_an_image_nor_moves_its_channels(shape, is_last):
    (leaf,) = Spaces(Box(0, 1, shape), Discrete(2)).with_real_time(RealTime(16)).observations.leaves
    assert channels_last(leaf) is is_last


@pytest.mark.parametrize(
    ("space", "real_time", "message"),
    [
        (Box(0, 1), RealTime(0), "frame_stack is 0"),
        (Box(0, 1), RealTime(1, 65), "previous_actions is 65, but must be a whole number from 0 to 64"),
        (Box(0, 1, (1000, 1000)), RealTime(3), "stacked observation's bytes come to 12,000,000"),
        (MultiDiscrete(np.arange(9000) + 2), RealTime(64), "bounds that differ by element come to 576,000"),
        (Dict(previous_actions=Box(0, 1)), RealTime(1, 1), "has a field 'previous_actions' already"),
    ],
)
def test_a_stack_that_cannot_be_made_is_refused(space, real_time, message):
    with pytest.raises(InputError, match=message):
        Spaces(space, Discrete(2)).with_real_time(real_time)


def test_a_described_stack_must_be_the_one_that_it_claims():
    game = Spaces(Box(0, 1), Discrete(2))
    with pytest.raises(ProtocolError, match="not the stack"):
        Spaces.described(*game.descriptions, RealTime(2, observation_space=game.descriptions[0]))
