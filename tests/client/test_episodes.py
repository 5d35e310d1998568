"""Opponents, teams and a lesson's parameters, with no server."""

from types import SimpleNamespace

import numpy as np
import pytest

from rl_client import ClosedError, InputError
from rl_client.acting import lessons
from rl_client.acting.context import EpisodeContext
from rl_client.acting.opponents import Opponents
from rl_client.acting.policy import Policy
from rl_client.batch import act_batch
from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import version_of
from rl_client.episodes import Episodes
from rl_client.match import Side
from rl_shared.errors import ProtocolError
from rl_shared.protocol.messages import MATCH, Lesson
from tests.support.games import DISCRETE

SEEN = np.zeros(4)


class Always(Policy):
    """It always takes the action whose number is its version."""

    def run_many(self, observations, memories):
        return np.tile(100 * np.eye(3, dtype="f4")[self.version], (len(observations), 1)), memories

    def run_one(self, observation, memory):
        return self.run_many([observation], memory)[0][0], memory


class Game:
    def __init__(self, newest_share=0.0, lesson=None):
        self.outbox, self.context = Outbox(), EpisodeContext(DISCRETE, np.random.default_rng(0))
        self.outbox.set_filter(b"run", 0)
        past, self.newest = (Always(b"run", version, None, {}, 0) for version in (0, 1))
        self.server = SimpleNamespace(lesson=lesson, opponents=lambda: Opponents((past,), (1,), newest_share))
        self._episodes = Episodes(self.context, lambda: self.newest, self.outbox, self.server)

    def episode(self, training=True):
        return self._episodes.start(Side(training, explore=True))

    def outcomes(self):
        return [(each.kind, each.total, each.version) for each in self.outbox.take_outcomes(99)]

    def results(self):
        return [total for kind, total, _ in self.outcomes() if kind == MATCH]


def finish(episode, reward=0, **options):
    episode.act(SEEN)
    episode.reward(reward)
    episode.end(**options)


def test_a_past_version_keeps_playing_and_neither_its_steps_nor_its_return_are_sent():
    game = Game()
    rival = (me := game.episode()).opponent()
    assert (me.act(SEEN), rival.act(SEEN)) == (1, 0)
    game.newest = Always(b"run", 2, None, {}, 0)
    assert act_batch(game.context, [rival, me], [SEEN, SEEN], None) == [0, 2]
    assert (me.version, rival.version) == (2, 0)
    finish(me, 1), finish(rival, -1)
    assert [version_of(each) for each in game.outbox.take(99)] == [1, 2, 2]
    assert game.outcomes() == [("training", 1, None), (MATCH, 1, 0)]
    assert game.outbox.dropped() == {}


def test_the_newest_version_trains_on_both_sides_and_is_not_rated_against_itself():
    game = Game(newest_share=1)
    rival = (me := game.episode()).opponent()
    finish(me, 1), finish(rival, -1)
    assert (len(game.outbox), game.outcomes()) == (2, [("training", 1, None), ("training", -1, None)])


@pytest.mark.parametrize(
    ("own", "other", "stated", "score"),
    [
        (2, 1, None, 1),
        (1, 2, None, 0),
        (1, 1, None, 0.5),
        (2, 1, "win", 0),
        (0, 1, "loss", 1),
        (5, 1, "draw", 0.5),
    ],
)
def test_the_higher_total_wins_unless_a_result_is_stated(own, other, stated, score):
    game = Game()
    rival = (me := game.episode()).opponent()
    finish(rival, other, result=stated)
    assert game.results() == []
    finish(me, own)
    assert game.results() == [score]


def test_teams_add_their_rewards_and_each_keeps_one_version():
    game = Game()
    me = game.episode()
    rivals = [me.opponent(), me.opponent()]
    rivals.append(rivals[0].teammate())
    mates = [me, me.teammate(), rivals[1].opponent()]
    assert [each.version for each in (*mates, *rivals)] == [1, 1, 1, 0, 0, 0]
    for each, reward in zip([*rivals, *mates], [5, 0, 0, 2, 2, 2], strict=True):
        assert game.results() == []
        finish(each, reward)
    assert game.results() == [1]
    with pytest.raises(ClosedError):
        me.opponent()


@pytest.mark.parametrize(("result", "problem"), [("win", "made it a 'loss'"), (True, 'must be "win"')])
def test_a_bad_result_changes_nothing(result, problem):
    game = Game()
    rival = (me := game.episode()).opponent()
    finish(rival, result="win")
    with pytest.raises(InputError, match=problem):
        finish(me, 9, result=result)
    me.end(result="loss")
    assert (len(game.outbox), game.results()) == (1, [0])


@pytest.mark.parametrize("spoiler", ["abandoned", "recorded", "an evaluation"])
def test_a_game_that_the_versions_did_not_play_out_in_training_is_not_rated(spoiler):
    game = Game()
    me = game.episode(training=spoiler != "an evaluation")
    rival, third = me.opponent(), me.opponent()
    third.record(SEEN, 1) if spoiler == "recorded" else third.act(SEEN)
    third.abandon() if spoiler == "abandoned" else third.end()
    finish(me, 1), finish(rival)
    assert game.results() == []
    assert game.outbox.demonstrations == (spoiler == "recorded")


def test_each_game_draws_parameters_that_its_episodes_share_and_keep():
    game = Game(lesson=Lesson(3, {"start": [1]}, {"size": (2, 4), "wind": (0, 0.5)}))
    drawn = [game.episode().parameters for _ in range(100)]
    assert {each["size"] for each in drawn} == {2, 3, 4}
    assert len({each["wind"] for each in drawn if 0 <= each["wind"] <= 0.5}) == 100
    drawn[0]["start"].append(2)
    me = game.episode()
    game.server.lesson = None
    assert (me.opponent().parameters, me.parameters["start"]) == (me.parameters, [1])
    finish(me)
    assert (game.outbox.take_outcomes(1)[0].lesson, game.episode().parameters) == (3, {})


@pytest.mark.parametrize("bounds", [(1,), (2, 1), (0, "1"), (0, float("nan")), (0, 2**63)])
def test_a_malformed_range_is_refused(bounds):
    with pytest.raises(ProtocolError, match="'size' must be two numbers"):
        lessons.checked(Lesson(1, ranges={"size": bounds}))
