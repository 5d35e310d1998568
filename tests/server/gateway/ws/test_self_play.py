"""The league at both ends of the protocol, joined in memory."""

from dataclasses import replace

import numpy as np
import pytest

from rl_server.config.settings import LeagueSettings
from rl_server.gateway.ws.session import Session
from rl_server.runs.league import League as ServerLeague
from rl_shared.errors import ProtocolError
from rl_shared.protocol.messages import MATCH, Delta, League, Opponent, Outcome, SelfPlay
from tests.support.pair import Pair


@pytest.fixture
def pair():
    pair = Pair(hidden=1024)
    pair.run.league = ServerLeague(LeagueSettings(size=4, every=3), pair.run.stream.history)
    pair.reconnect()
    pair.settle()
    pair.client.opponents()
    pair.settle()
    return pair


def advance(pair, versions, *, settle=True, score=0.5):
    for _ in range(versions):
        for member in list(pair.run.league.members):
            pair.run.add_outcome(Outcome(score, kind=MATCH, version=member))
        pair.now += 100
        pair.publish(keyframe=pair.run.stream.version % 7 == 6)
        if settle:
            pair.settle()


def holds_the_league(pair):
    held = pair.client.opponents().policies
    for each in held:
        np.testing.assert_equal(each.weights, pair.weights[pair.run.id, each.version].floats())
    return sorted(each.version for each in held) == list(pair.run.league.members)


def test_a_client_that_follows_the_stream_downloads_no_opponent_and_holds_only_members(pair):
    advance(pair, 30)
    members = list(pair.run.league.members)
    assert (len(members), members[0]) == (4, 0)
    assert members[-1] > 27
    assert holds_the_league(pair)
    assert Opponent not in pair.kinds_delivered()


def test_a_member_is_kept_while_the_client_catches_up(pair):
    advance(pair, 4, settle=False)
    pair.reconnect()
    pair.settle()
    assert list(pair.run.league.members) == [0, 1, 3]
    assert holds_the_league(pair)
    assert Opponent not in pair.kinds_delivered()


def test_a_late_client_downloads_members_only_once_its_game_wants_them_and_after_any_delta(pair):
    advance(pair, 20)
    pair.client = Pair().client
    pair.reconnect()
    pair.settle()
    assert Opponent not in pair.kinds_delivered()
    pair.client.opponents()
    for step in pair.client_sends, pair.server_reads, pair.server_sends, pair.server_sends:
        step()
    assert len(pair.down) == 1
    pair.client_reads()
    advance(pair, 1, settle=False)
    pair.settle()
    kinds = [each for each in pair.kinds_delivered() if each is not League]
    assert kinds[:3] == [Opponent, Delta, Opponent]
    assert holds_the_league(pair)


def test_a_download_goes_on_after_a_reconnect(pair):
    advance(pair, 20)
    pair.client = Pair().client
    pair.reconnect()
    pair.settle()
    pair.client.opponents()
    for step in pair.client_sends, pair.server_reads, pair.server_sends, pair.client_reads:
        step()
    pair.reconnect()
    pair.settle()
    places = [(each.version, each.offset) for each in pair.delivered if isinstance(each, Opponent)]
    assert len(places) == len(set(places))
    assert places[1] == (places[0][0], 4096)
    assert holds_the_league(pair)


def test_a_new_run_has_other_opponents(pair):
    advance(pair, 5)
    pair.restart()
    pair.settle()
    assert [(each.run, each.version) for each in pair.client.opponents().policies] == [(pair.run.id, 0)]


def test_a_released_client_hears_nothing_of_it(pair):
    session = Session(replace(pair.client.hello(), league=False), pair.run)
    assert not session.next_message().league
    assert not any(isinstance(each, League) for each in iter(session.next_message, None))
    with pytest.raises(ProtocolError, match="unexpected selfplay"):
        session.receive(SelfPlay())


@pytest.mark.parametrize(
    "roster",
    [
        League((1,), b"", 0.5),
        League((1,), b"\0", 0.5),
        League((1,), b"1", 2),
        League((1,) * 65, b"1" * 65, 0),
    ],
)
def test_a_malformed_league_is_refused(pair, roster):
    with pytest.raises(ProtocolError, match="a league"):
        pair.client.receive(roster, 0)


def test_a_member_that_still_wins_is_played_most_stays_and_is_the_best(pair):
    advance(pair, 4)
    league = pair.run.league
    for _ in range(40):
        for _ in range(5):
            for member in list(league.members):
                league.add_result(member, float(member != 1))
        advance(pair, 1, score=1)
    shares = {each.version: each.share for each in league.status().members}
    assert (league.best().version, max(shares, key=shares.get)) == (1, 1)
    assert sum(shares.values()) == pytest.approx(0.8)
    rng, newest = np.random.default_rng(0), pair.client.policy
    chosen = [pair.client.opponents().choose(newest, rng) for _ in range(2000)]
    assert sum(each is not None and each.version == 1 for each in chosen) / 2000 == pytest.approx(
        shares[1], abs=0.06
    )


def test_no_version_joins_without_games_and_odd_results_are_ignored(pair):
    for version, score in (None, 1), (5, 1), (0, 7):
        pair.run.add_outcome(Outcome(score, kind=MATCH, version=version))
    for _ in range(5):
        pair.publish()
    assert (list(pair.run.league.members), pair.run.league.games, pair.run.league.best()) == ([0], 0, None)
