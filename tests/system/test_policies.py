"""Several policies on one server: their own settings, and managing them while games are connected."""

import logging
from urllib.error import HTTPError

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from typer.testing import CliRunner

from rl_client import RefusedError
from rl_server.cli import commands
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_server.stream import history
from rl_server.training.encoder import keyframes
from rl_shared.errors import Error, InputError
from rl_shared.protocol import keepalive
from rl_shared.spaces.layout import Spaces
from tests.support.games import DISCRETE, play, play_until, trains_further
from tests.support.server import TOKEN, Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("no_detours")

QUICK = "train.batch_size=20", "train.epochs=1", "train.lr=0.01", "train.replay=off", "imitation.epochs=0"
WIDER = Spaces(Box(-10, 10, (6,), np.float32), Discrete(3))


def policies(server, *words, answer=None):
    place = "--data-dir", str(server.data_dir), "--token", TOKEN
    return (
        CliRunner().invoke(commands.app, ["policies", *words, *place], answer, catch_exceptions=False).stdout
    )


def refusal(call, *arguments):
    with pytest.raises(HTTPError) as error:
        call(*arguments)
    return error.value.code, error.value.read().decode()


def demonstrate(client):
    episode = client.episode()
    episode.record(np.zeros(4), 1)
    episode.end()
    eventually(lambda: not client.status().demonstrations_queued)


def pause(server, client):
    """Returns the version at which the server and the client have come to rest."""
    server.patch("/api/training", {"paused": True})
    version = server.post("/api/checkpoint")["version"]
    eventually(lambda: client.status().version == version)
    return version


def test_each_policy_trains_with_its_own_settings(serve, join):
    own = "algo=appo", "model.hidden=8,8", "stop.steps=30", "action_space=Discrete(3)", "stream.mode=lossless"
    server = serve(*QUICK, *(f"policies.Scout.{each}" for each in own))
    scout, other = join(server, None, policy="Scout", observation_space=DISCRETE.observation), join(server)
    while scout.wait_for_learner():
        play(scout, 10)
    trains_further(other)
    assert [server.policy(each)["parameters"] for each in ("Scout", "default")] == [139, 131]
    assert [each.status().finished for each in (scout, other)] == [True, False]
    assert server.policy("Scout")["last_update"]["fitted_kl"] == 0


def test_a_token_can_be_limited_to_some_policies(serve, join, monkeypatch):
    monkeypatch.setattr(keepalive, "TICK_S", 0.2)
    server = serve()
    players = Players(DataFolder(server.data_dir))
    token = players.add("friend", ["default"])
    with pytest.raises(RefusedError, match="may play only 'default', and not 'other'"):
        join(server, token=token, policy="other")
    client = join(server, token=token)
    players.limit("friend", ["other"])
    eventually(lambda: "may play only 'other'" in (client.status().error or ""))
    players.limit("friend", [])
    assert join(server, token=token).status().connected
    assert list(server.get("/api/status")["policies"]) == ["default"]


def test_nothing_is_destroyed_without_a_confirmation(serve, join):
    server = serve(*QUICK, "tls.mode=off")
    trains_further(client := join(server))
    version = pause(server, client)
    for words in ["reset", "default"], ["delete", "default"], ["rollback", "default", "--to", "0"]:
        for answer in "n\n", "":
            with pytest.raises(InputError, match="nothing was changed"):
                policies(server, *words, answer=answer)
    for call, path in (server.post, "/reset?"), (server.delete, "?"), (server.post, "/rollback?to=0&"):
        assert refusal(call, f"/api/policies{path}policy=default&confirm=yes")[0] == 400
    player = Players(DataFolder(server.data_dir)).token("default")
    assert refusal(server.delete, "/api/policies?policy=default&confirm=default", player)[0] == 403
    with pytest.raises(Error, match="no policy 'defualt'; the server has 'default'"):
        policies(server, "reset", "defualt", "--yes")
    assert f"default: version {version}, " in policies(server, "list")


def test_after_a_reset_games_go_on_from_nothing_and_demonstrations_stay(serve, join):
    server = serve(*QUICK, "train.replay=auto")
    demonstrate(client := join(server))
    trains_further(client)
    episode = client.episode()
    episode.act(np.zeros(4))
    assert "from version 0" in policies(server, "reset", "default", answer="y\n")
    fresh = server.policy()
    assert [fresh[key] for key in ("version", "steps_trained", "steps_stored", "demonstration_steps")] == [
        0,
        0,
        0,
        1,
    ]
    eventually(lambda: client.status().version == 0)
    episode.act(np.zeros(4))
    trains_further(client)
    assert server.get("/api/status")["lost_clients"] == []
    policies(server, "reset", "default", "--yes", "--delete-demonstrations")
    assert server.policy()["demonstration_steps"] == 0


def test_a_deleted_policy_stays_deleted_and_leaves_only_its_demonstrations(serve, join):
    server = serve(*QUICK, "train.replay=auto")
    demonstrate(client := join(server))
    trains_further(client)
    policies(server, "delete", "default", "--yes")
    eventually(lambda: "has been deleted" in (client.status().error or ""))
    play(client, 10)
    assert [each.name for each in server.data_dir.glob("policies/*/*")] == ["demonstrations.sqlite"]
    assert (server.get("/api/policies"), server.get("/api/status")["lost_clients"]) == ([], [])
    join(server, policy="other").close()
    with pytest.raises(Error, match="has left its demonstrations"):
        policies(server, "fork", "other", "default")
    policies(server, "delete", "other", "--yes")
    policies(server, "delete", "default", "--yes", "--delete-demonstrations")
    assert list(server.data_dir.glob("policies/*")) == []
    assert join(server, WIDER).status().version == 0


def test_a_rollback_restores_exact_weights_from_anywhere_in_the_run(join, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_MAX_DELTAS", 3)
    monkeypatch.setattr(keyframes, "_MAX_CHAIN_DELTAS", 2)
    settings = *QUICK, f"data_dir={tmp_path / 'data'}", "checkpoint.snapshots=4", "algo=appo"
    with Server(*settings) as server, join(server) as client:
        played = {0: client._session.policy.weights}
        for _ in range(6):
            trains_further(client)
            version = pause(server, client)
            played[version] = client._session.policy.weights
            server.patch("/api/training", {"paused": False})
        newest, (listed,) = pause(server, client), server.get("/api/policies")
        older = listed["older_versions"]
        assert (older[0], 2 <= len(older) <= 3) == (0, True)
        for version in older:
            manifest, weights = server.export(f"version={version}")
            np.testing.assert_equal((manifest.version, weights), (version, played[version]))
        for query in "version=1", f"version={newest + 1}":
            code, detail = refusal(server.export, query)
            assert (code, f"it has 0, {older[1]}, " in detail) == (404, True)
        before = server.export(f"version={newest}")[1]

        assert f"as version {newest + 1}" in policies(server, "rollback", "default", f"--to={older[1]}", "-y")
        eventually(lambda: client.status().version == newest + 1)
        np.testing.assert_equal(client._session.policy.weights, played[older[1]])
        server.post(f"/api/policies/rollback?policy=default&confirm=default&to={newest}")
        np.testing.assert_equal(server.export(f"version={newest + 2}")[1], before)
        policies(server, "rollback", "default", "--to=0", "--yes")
        assert list(server.data_dir.rglob(f"snapshots/{newest + 2:08}.zip"))

    # The learner has gone back too, or its next version would return to where it was.
    with Server(*settings, "train.lr=1e-7") as server, join(server) as client:
        trains_further(client)
        last = "network.last.weight"
        np.testing.assert_allclose(client._session.policy.weights[last], played[0][last], atol=1e-3)
        assert np.abs(before[last] - played[0][last]).max() > 0.01


def test_a_finished_policy_can_go_back_to_its_best(serve, join):
    server = serve(*QUICK, "stop.steps=200")
    trains_further(client := join(server))
    with pytest.raises(Error, match="no best version yet"):
        policies(server, "rollback", "default", "--to=best", "--yes")
    with pytest.raises(Error, match="is no version"):
        policies(server, "rollback", "default", "--to=-1", "--yes")
    (evaluation := client.episode(training=False)).act(np.zeros(4))
    best = evaluation._policy.weights
    evaluation.end()
    while client.wait_for_learner():
        play(client, 10)
    eventually(lambda: server.policy()["best"])
    last = client.status().version
    policies(server, "rollback", "default", "--to", "Best", "--yes")
    eventually(lambda: client.status().version == last + 1)
    np.testing.assert_equal(client._session.policy.weights, best)


def test_after_a_restart_early_versions_are_kept_and_a_rollback_ends_a_stop(join, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_server.runs.scores._STORED_VERSIONS", 2)
    settings = *QUICK, f"data_dir={tmp_path / 'data'}", "stop.return_mean=1"
    with Server(*settings) as server, join(server) as client:
        while client.wait_for_learner():
            play(client, 4, episode_steps=2)
        second = server.export("version=2")[1]
    with Server(*settings) as server, join(server) as client:
        np.testing.assert_equal(server.export("version=2")[1], second)
        eventually(lambda: client.status().finished)
        policies(server, "rollback", "default", "--to=2", "--yes")
        eventually(lambda: not client.status().finished)
        trains_further(client)


def test_a_fork_with_more_inputs_acts_as_its_origin_did_and_outlives_restarts(join, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = (
        *QUICK,
        f"data_dir={tmp_path / 'data'}",
        "policies.old.model.hidden=8",
        "policies.odd.model.hidden=9",
    )
    with Server(*settings) as server, join(server, policy="old") as old:
        play_until(old, lambda: old.status().version > 4)
        with pytest.raises(RefusedError, match="`rl-server policies fork old NEW`"):
            join(server, WIDER, policy="old")
        server.patch("/api/training?policy=old", {"paused": True})
        for name, problem in ("old", "already"), ("odd", "must have the same layers"), ("", "1 to 64"):
            with pytest.raises(Error, match=problem):
                policies(server, "fork", "old", name)
        policies(server, "fork", "old", "new")
        policies(server, "fork", "old", "same", "--from=2")
        eventually(lambda: old.status().version == server.policy("old")["version"])
    with pytest.raises(InputError, match="no server is running"):
        policies(server, "list")

    with Server(*settings) as server:
        assert server.get("/api/status")["forks"] == {"new": "old", "same": "old"}
        assert "same: waiting for a first client, to start from version 2 of 'old'" in policies(
            server, "list"
        )
        policies(server, "delete", "same", "--yes")
        with join(server, WIDER, policy="new") as new:
            seen, memory = (
                np.random.default_rng(0).uniform(-10, 10, (50, 6)).astype("f4"),
                np.zeros((50, 0), "f4"),
            )
            was, now = (
                old._session.policy.run_many(seen[:, :4], memory),
                new._session.policy.run_many(seen, memory),
            )
            np.testing.assert_allclose(now[0], was[0], atol=1e-5)
            assert np.ptp(was[0]) > 0.05
            trains_further(new)
    assert "of 'old'; kept: action; kept in part: observation." in caplog.text
    with Server(*settings) as server:
        assert (server.policy("new")["version"] >= 2, server.get("/api/status")["forks"]) == (True, {})


def test_the_commands_reach_a_server_with_tls(serve):
    server = serve("tls.mode=on")
    assert policies(server, "list") == "No game has joined yet.\n"
    with pytest.raises(InputError, match="pass it as --token"):
        CliRunner().invoke(
            commands.app, ["policies", "list", "--data-dir", str(server.data_dir)], catch_exceptions=False
        )
