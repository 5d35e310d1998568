"""`act_batch` against single calls, on real exported models."""

import copy
import gc

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_client import ClosedError, InputError
from rl_client.acting import batches
from rl_client.acting.context import EpisodeContext
from rl_client.acting.invalid import InvalidValues
from rl_client.batch import act_batch
from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import to_columns
from rl_client.episode import Episode
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime
from tests.support.games import CONTINUOUS, DISCRETE, NESTED, fragment
from tests.support.learners import Loop

MASKED = Spaces(Dict(x=Box(0, 1, (2,)), action_mask=MultiBinary(5)), MultiDiscrete([2, 3]))
SCREEN = Spaces(Box(0, 255, (40, 48, 3), np.uint8), Discrete(3)).with_real_time(RealTime(2, 1))


class Player:
    """What a client is to its episodes."""

    def __init__(self, spaces, loop, invalid="raise"):
        self.context = EpisodeContext(spaces, np.random.default_rng(1), InvalidValues(invalid))
        self.outbox, self._loop, self._numbers = Outbox(), loop, iter(range(999))
        self.outbox.set_filter(b"run", 0)

    def episode(self, training=True, explore=True):
        arguments = next(self._numbers), self.context, lambda: self._loop.policy, self.outbox
        return Episode(*arguments, training=training, explore=explore)

    def uploaded(self):
        return to_columns(self.outbox.take(10**6), self._loop.spaces)


def leaves(value):
    if isinstance(value, dict | tuple | list):
        return [x for part in (value.values() if isinstance(value, dict) else value) for x in leaves(part)]
    return [value]


def assert_same(batched, single):
    for own, other in zip(leaves(batched), leaves(single), strict=True):
        own_array, other_array = np.asarray(own), np.asarray(other)
        assert (type(own), own_array.dtype, own_array.shape) == (
            type(other),
            other_array.dtype,
            other_array.shape,
        )
        if own_array.dtype.kind == "f":
            np.testing.assert_allclose(own, other, atol=1e-4)
        else:
            assert own_array.tobytes() == other_array.tobytes()


def observation(space):
    seen = space.sample()
    if isinstance(space, Dict) and "action_mask" in space.spaces:
        seen["action_mask"][-1] = 1
    return seen


def compare(spaces, loop):
    """Agents come and go, rest, and evaluate, while the policy changes under them."""
    space, rng, players = (
        spaces.game.observation,
        np.random.default_rng(0),
        [Player(spaces, loop) for _ in "ab"],
    )
    space.seed(0)
    pairs = []
    for tick in range(12):
        kind = [{}, {}, {"training": False}, {"training": False, "explore": False}][tick % 4]
        pairs.append([each.episode(**kind) for each in players])
        acting = [pairs[i] for i in rng.permutation(len(pairs))[: max(len(pairs) - 1, 1)]]
        seen = [observation(space) for _ in acting]
        given = concatenate(space, seen, create_empty_array(space, len(seen))) if tick % 2 else seen
        masks = None
        if spaces is DISCRETE and tick > 3:
            masks = np.eye(3)[rng.integers(3, size=len(seen))] + [0, 0, 1] > 0
            masks = masks if tick % 3 else [None, *masks[1:]]
        actions = act_batch(players[0].context, [x for x, _ in acting], given, masks)
        assert_same(
            actions, [x.act(seen[i], None if masks is None else masks[i]) for i, (_, x) in enumerate(acting)]
        )
        for i, pair in enumerate(acting):
            for each in pair:
                each.reward(tick + i / 10)
        if tick % 5 == 4:
            for each in pairs.pop(0):
                each.end(seen[0], truncated=tick == 4)
            loop.train(
                [fragment(64, loop.spaces, tick, loop.policy.memory_size, version=loop.policy.version)]
            )
    batched, single = (each.uploaded() for each in players)
    assert len({*batched.headers[:, 3]}) == 3
    assert_same(
        batched._replace(masks=0, headers=batched.headers[:, :5]),
        single._replace(masks=0, headers=single.headers[:, :5]),
    )
    for own, other in zip(batched.split(), single.split(), strict=True):
        assert np.all(
            (True if own.masks is None else own.masks) == (True if other.masks is None else other.masks)
        )


@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        (DISCRETE, ()),
        (CONTINUOUS, ("model.memory=lstm",)),
        (MASKED, ("model.memory=attention",)),
        (NESTED, ()),
        (SCREEN, ("model.image_size=24",)),
    ],
    ids=["discrete", "lstm", "attention", "nested", "screen"],
)
def test_a_batch_gives_the_actions_and_the_steps_that_single_calls_give(spaces, settings):
    loop = Loop(spaces, "train.lr=0.03", *settings)
    assert loop.policy._takes_batches
    compare(spaces, loop)


class MixesRows(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()
        self.layer = torch.nn.Linear(4, 8)

    def forward(self, seen):
        return self.layer(seen / (1 + seen.abs().max()))


def test_a_custom_model_that_mixes_its_rows_is_run_for_one_agent_at_a_time(caplog):
    loop = Loop(DISCRETE, factory=MixesRows)
    assert "one agent at a time" in caplog.text
    compare(DISCRETE, loop)


GOOD = [[0, 0, 0, 0]] * 3


@pytest.mark.parametrize(
    ("observations", "masks", "message"),
    [
        (np.float32([[0] * 4, [0] * 4, [0, np.nan, 0, 0]]), None, "at index 2: observation[1] is nan"),
        ([[0] * 4, [0] * 3, [0] * 4], None, "at index 1: observation has shape (3,)"),
        ([[0] * 4, "text", [0] * 4], None, "at index 1: observation must hold numbers"),
        (GOOD, np.array([[1, 0, 0], [1, 0, 0], [0, 0, 0]]), "at index 2: mask is all zeros"),
        (GOOD, [None, [1, 2, 0], None], "at index 1: mask[1] is 2"),
        (GOOD[:2], None, "observations has 2 entries, but there are 3 episodes"),
        (GOOD, [None], "masks has 1 entries"),
        (None, None, "observations is a NoneType"),
        ({"a": GOOD}, None, "observations is a dict, but must be a list"),
    ],
)
def test_a_bad_value_names_its_index_and_changes_nothing(observations, masks, message):
    loop = Loop(DISCRETE, "model.memory=lstm")
    players = [Player(DISCRETE, loop) for _ in "ab"]
    episodes = [[each.episode() for _ in range(3)] for each in players]
    for player, own in zip(players, episodes, strict=True):
        act_batch(player.context, own, GOOD, None)
        if player is players[0]:
            with pytest.raises(InputError) as raised:
                act_batch(player.context, own, observations, masks)
        for _ in range(3):
            act_batch(player.context, own, GOOD, None)
    assert message in str(copy.copy(raised.value))
    assert_same(*(each.uploaded() for each in players))


def test_episodes_must_be_open_distinct_and_the_clients_own():
    loop = Loop(DISCRETE)
    player = Player(DISCRETE, loop)
    own, ended, foreign = player.episode(), player.episode(), Player(DISCRETE, loop).episode()
    ended.end()
    for other, error, message in (
        (own, InputError, r"episodes\[1\] is episodes\[0\] again"),
        (foreign, InputError, r"episodes\[1\] belongs to another client"),
        (3, InputError, r"episodes\[1\] has the type int"),
        (ended, ClosedError, r"episodes\[1\]: this episode has ended"),
    ):
        with pytest.raises(error, match=message):
            act_batch(player.context, [own, other], GOOD[:2], None)
    assert (own.steps, act_batch(player.context, [], [], None)) == (0, [])


def test_repairs_are_counted_once_and_nested_masks_are_read_by_part():
    spaces = Spaces(DISCRETE.observation, Tuple([Discrete(2), Discrete(2)]))
    loop = Loop(spaces)
    player = Player(spaces, loop, "repair")
    episodes, masks = [player.episode(), player.episode()], (np.eye(2), np.array([[0, 1], [0, 1]]))
    assert act_batch(player.context, episodes, [[np.nan] * 4, [0] * 4], masks) == [(0, 1), (1, 1)]
    assert player.context.invalid.count == 4


def test_queued_steps_give_the_garbage_collector_nothing_to_look_at():
    player = Player(SCREEN, Loop(SCREEN, "model.image_size=24"))
    episodes, seen = [player.episode(), player.episode()], SCREEN.game.observation.sample()
    act_batch(player.context, episodes, [seen, seen], None)
    episodes[0].act(seen)
    act_batch(player.context, episodes, [seen, seen], None)
    for _ in range(4):  # Each pass lets go of one more level of tuples.
        gc.collect()
    assert [gc.is_tracked(each) for each in player.outbox.take(9)] == [False] * 3


def test_agents_are_never_taken_for_parts_where_there_are_as_many_of_each():
    spaces = Spaces(Dict(place=Tuple([Discrete(9), Discrete(9)])), MultiDiscrete([2, 2]))
    context, places = EpisodeContext(spaces, np.random.default_rng(0)), [(1, 2), (3, 4)]
    for given in places, np.array(places), tuple(np.array(places).T):
        assert batches.check(context, {"place": given}, None, 2).records == [b"\1\2", b"\3\4"]
    masks = np.array([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [1, 0, 1, 1]], bool)
    for count in 2, 3, 4:
        own, seen = masks[:count], [{"place": (0, 0)}] * count
        for given in tuple(own), (own[:, :2], own[:, 2:]):
            assert batches.check(context, seen, given, count).legal.tolist() == own.tolist()
    assert act_batch(context, [], [], None) == []
