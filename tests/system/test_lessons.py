"""A curriculum on a real server, for a game's own loop and for every kind that `rl-client play` runs."""

from urllib.error import HTTPError

import numpy as np
import pytest

from rl_shared.protocol.link import Link
from tests.support.server import TOKEN, Server
from tests.support.waiting import eventually

DUELS = "tests.support.duels"
LESSONS = (
    "[{parameters = {size = 2}, return_mean = 2, episodes = 5}, {parameters = {size = {min = 3, max = 4}}}]"
)


def play(episode):
    episode.act(np.zeros(4))
    episode.reward(episode.parameters["size"])
    episode.end()
    return episode.parameters["size"]


def test_all_games_move_on_together_and_the_lesson_outlives_both_ends(join, tmp_path):
    settings = f"curriculum={LESSONS}", f"data_dir={tmp_path / 'data'}"
    with Server(*settings) as server, join(server) as client, join(server) as idle:
        (evaluation := client.episode(training=False)).reward(100)
        play(evaluation)
        eventually(lambda: server.policy()["best"])
        assert [play(client.episode()) for _ in range(5)] == [2] * 5
        eventually(lambda: idle.episode().parameters["size"] > 2 and client.episode().parameters["size"] > 2)
        play(client.episode(training=False))
        eventually(lambda: server.policy()["best"]["return_mean"] < 5)
        assert [each["lesson"] for each in server.get("/api/history")["lessons"]] == [2]
    with join(server) as offline:
        assert {play(offline.episode()) for _ in range(50)} == {3, 4}
    with Server(*settings, port=server.port) as server, join(server) as client:
        assert (server.policy()["lesson"]["number"], client.episode().parameters["size"] > 2) == (2, True)
        assert server.patch("/api/lesson", {"number": 1}) == {
            "number": 1,
            "lessons": 2,
            "parameters": {"size": 2},
        }
        eventually(lambda: client.episode().parameters == {"size": 2})
        with pytest.raises(HTTPError, match="422"):
            server.patch("/api/lesson", {"number": 3})
    with Server(settings[1], port=server.port) as server, join(server) as client:
        assert (server.policy()["lesson"], client.episode().parameters) == (None, {})


@pytest.fixture
def play_command(serve, client_command):
    server = serve("curriculum=[{parameters = {size = 2}}]")
    link = Link(server.url, TOKEN).with_secret()

    def play_command(game, *flags):
        status = client_command(["play", f"{DUELS}:{game}", "--server", link, "--episodes=7", *flags])
        eventually(lambda: not server.get("/api/status")["clients"])
        return status, server.policy()

    return play_command


@pytest.mark.parametrize(
    "arguments",
    [
        ["Corridor"],
        ["Corridor", "--num-envs=3"],
        ["Corridor", "--copies=1"],
        *(["corridors", f"--env-arg=mode={mode}"] for mode in ("NextStep", "SameStep", "Disabled")),
    ],
    ids=" ".join,
)
def test_every_reset_gets_the_parameters_as_options(play_command, arguments):
    status, policy = play_command(*arguments)
    assert (status, policy["episodes"], policy["return_mean"]) == (0, 7, 2)


def test_a_pettingzoo_game_gets_them_too(play_command):
    assert play_command("Bids", "--self-play")[1]["metrics"] == {"size": 2}


def test_each_policy_of_one_game_passes_its_own_lessons(serve, client_command):
    server = serve("curriculum=[{return_mean = -9, episodes = 2}, {}]")
    link = Link(server.url, TOKEN).with_secret()
    client_command(["play", f"{DUELS}:Bids", "--server", link, "--episodes=3", "--policy-of=right=other"])
    eventually(lambda: [server.policy(name)["lesson"]["number"] for name in ("default", "other")] == [2, 2])


def test_a_game_that_takes_no_options_is_refused(play_command, capsys):
    assert play_command("WithoutOptions")[0] == 1
    assert "takes no options" in capsys.readouterr().err
