"""Self-play against a real server: the league, its ratings, and `rl-client play --self-play`."""

import numpy as np
import pytest

from rl_client import ExportedPolicy
from rl_client.sync.league_receiver import LeagueReceiver
from rl_shared.protocol.link import Link
from tests.support.server import TOKEN, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_detours")

BIDS, SEEN = "tests.support.duels:Bids", np.zeros(4)
SETTINGS = "train.lr=0.01", "train.replay=off", "league.size=4", "league.every=2"


def duel(client):
    rival = (me := client.episode()).opponent()
    lead = me.act(SEEN) - rival.act(SEEN)
    me.reward(lead), rival.reward(-lead)
    me.end(), rival.end()
    return me.version, rival.version


def held(client):
    return sorted(each.version for each in client._session.league.opponents.policies)


def test_a_league_is_rated_decides_the_best_and_outlives_both_ends(join, tmp_path, monkeypatch):
    chunks, add_chunk = [], LeagueReceiver.add_chunk
    monkeypatch.setattr(LeagueReceiver, "add_chunk", lambda *each: chunks.append(each) or add_chunk(*each))
    settings = *SETTINGS, f"data_dir={tmp_path / 'data'}", "stop.steps=4000"
    with Server(*settings) as server, join(server) as client:
        assert server.get("/api/league")["members"] == []
        pairs = []
        while client.wait_for_learner():
            pairs.append(duel(client))
        client.close(10)
        eventually(lambda: not server.get("/api/status")["clients"])
        league, policy = server.get("/api/league"), server.policy()
        members = [each["version"] for each in league["members"]]
        assert (len(members), members[0], held(client), chunks) == (4, 0, members, [])
        assert league["rating"] > league["members"][0]["rating"] + 3
        assert league["members"][0]["newest_score"] > 0.65
        assert league["best"] > 0
        assert policy["last_update"]["entropy_weight"] == 0.2
        eventually(lambda: server.policy()["best"]["version"] == league["best"])
        assert server.export("best=true")[0].version == league["best"]
        past = sum(own > other for own, other in pairs)
        assert 0.5 < past / len(pairs) < 0.85
        assert policy["episodes"] == pytest.approx(2 * len(pairs) - past, rel=0.02)
        assert "rating" in server.get("/api/history")["series"]

    with join(server) as offline:
        assert (held(offline), offline.status().connected) == (members, False)
        assert {duel(offline)[1] for _ in range(400)} >= {*members[1:-1]}
    with Server(*settings, port=server.port) as server:
        assert server.get("/api/league") == league
        with join(server) as restarted:
            eventually(lambda: duel(restarted) and held(restarted) == members)
        assert chunks == []
        # Its keyframe lets a new client skip the members' versions.
        server.post("/api/policies/rollback?policy=default&confirm=default&to=best")
        members = [each["version"] for each in server.get("/api/league")["members"]]
        with join(server, cache_dir=tmp_path / "another PC") as late:
            eventually(lambda: duel(late) and held(late) == members)
        assert chunks

    shipped = ExportedPolicy(next(tmp_path.rglob("best.onnx"))).episode()
    assert (shipped.act(SEEN), shipped.opponent().act(SEEN) in range(3), shipped.parameters) == (2, True, {})


@pytest.mark.parametrize(
    ("flags", "beats_version_0"),
    [
        (["--env-arg=agents='red_0,red_1,blue_0,blue_1'", "--num-envs=4"], True),
        (["--env-arg=agents='a,b,c,d'", "--team=c, d", "--env-arg=upside_down=true"], False),
    ],
    ids=["teams by name", "a stated result"],
)
def test_the_command_plays_the_league(serve, client_command, flags, beats_version_0):
    server = serve(*SETTINGS, "stop.steps=4000")
    link = Link(server.url, TOKEN).with_secret()
    assert client_command(["play", BIDS, "--self-play", "--server", link, *flags]) == 0
    first = server.get("/api/league")["members"][0]
    assert first["games"] > 20
    assert (first["newest_score"] > 0.5) == beats_version_0


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["CartPole-v1", "--self-play"], "needs a PettingZoo game"),
        ([BIDS, "--team=left"], "--team needs --self-play"),
        ([BIDS, "--self-play", "--team=lift"], "'lift', but the game's agents are left, right"),
        ([BIDS, "--self-play", "--team=left,right"], "needs two sides"),
        ([BIDS, "--self-play", "--env-arg=agents='a,b,c,d'"], "Name one with --team"),
        ([BIDS, "--self-play", "--policy-of=left=other"], "needs one policy for all agents"),
    ],
)
def test_unclear_sides_are_refused_before_joining(client_command, capsys, arguments, problem):
    assert client_command(["play", *arguments, "--server=ws://token@127.0.0.1:1"]) == 1
    assert problem in capsys.readouterr().err
