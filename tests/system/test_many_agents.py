"""`rl-client play` on vector environments and PettingZoo's games, and a client with a crowd of agents."""

import sys

import imageio_ffmpeg
import numpy as np
import pytest

from rl_client.cli.arguments import make_parser
from rl_server.runs.inbox import Inbox
from rl_shared.protocol.link import Link
from rl_shared.rollouts.joining import join_consecutive
from tests.support.games import play_until
from tests.support.server import TOKEN, Server
from tests.support.waiting import eventually

CROWDS = "tests.support.crowds"
MODES = "NextStep", "SameStep", "Disabled"


@pytest.fixture
def received(monkeypatch):
    """The client and fragment of everything that the server has taken."""
    found, put = [], Inbox.put

    def noting(inbox, client, fragment, **options):
        found.append((client, fragment))
        return put(inbox, client, fragment, **options)

    monkeypatch.setattr(Inbox, "put", noting)
    return found


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def play(server, client_command):
    def play(game, *flags, episodes=1):
        link = Link(server.url, TOKEN).with_secret()
        return client_command(["play", game, "--server", link, f"--episodes={episodes}", "--seed=0", *flags])

    return play


def episodes_in(received, server):
    """Each episode as its first observed number, its turns, its rewards and whether it has terminated."""
    eventually(lambda: not server.get("/api/status")["clients"])
    return sorted(
        (x.observations["f0"][0, 0], x.observations["f0"][:, 1].tolist(), x.rewards.tolist(), x.terminated)
        for x in join_consecutive(received)
    )


THREE = (3, [0, 1, 2, 3], [1, 2, 3], False)
FOUR = (4, [0, 1, 2, 3, 3], [1, 2, 3, 4], True)
FIVE = (5, [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5], False)


@pytest.mark.parametrize(("mode", "masks"), [*((each, "info") for each in MODES), ("NextStep", "method")])
def test_a_vector_environment_gives_whole_episodes_in_each_autoreset_mode(
    mode, masks, play, server, received
):
    assert play(f"{CROWDS}:corridors", f"--env-arg=mode={mode}", f"--env-arg=masks={masks}", episodes=6) == 0
    assert episodes_in(received, server) == [THREE, THREE, FOUR, FOUR, FIVE, FIVE]
    policy = server.policy()
    assert (policy["episodes"], policy["evaluation_episodes"]) == (6, 0)
    assert policy["metrics"] == {"length 3": 1, "length 4": 1, "length 5": 1}


def test_num_envs_plays_copies_and_evaluates_whole_episodes(play, server, received):
    assert (
        play(f"{CROWDS}:Corridor", "--num-envs=4", "--env-arg=length=5", "--evaluate-every=3", episodes=6)
        == 0
    )
    assert episodes_in(received, server) == [FIVE] * 4
    assert (server.policy()["episodes"], server.policy()["evaluation_episodes"]) == (4, 2)


def test_a_turn_based_games_late_rewards_go_to_the_agents_own_last_action(play, server, received):
    assert play(f"{CROWDS}:Duel", "--num-envs=2", episodes=3) == 0
    first, second = (0, [0, 2, 2], [-2, -4], True), (1, [1, 3, 3], [-3, 0], True)
    assert episodes_in(received, server) == [first] * 3 + [second] * 3
    assert server.policy()["return_mean"] == (-6 - 4) / 2


@pytest.mark.parametrize(
    ("game", "flags", "episodes"),
    [
        ("Hunt", (), {"wolf": 4, "hare": 2}),
        ("Hunt", ("--policy=v2", "--policy-of=wolf_1=cub"), {"v2-wolf": 2, "cub": 2, "v2-hare": 2}),
        ("Arrivals", (), {"default": 4, "hare": 2}),
    ],
)
def test_agents_of_a_parallel_game_come_and_go_and_share_policies(
    game, flags, episodes, play, server, received
):
    assert play(f"{CROWDS}:{game}", *flags, episodes=2) == 0
    sits_out, comes_late = (0, [0, 2, 3, 4], [1 + 2, 3, 4], False), (1, [2, 3, 4], [3, 4], False)
    caught = (2, [0, 1, 1], [1, 2], True)
    assert episodes_in(received, server) == [sits_out] * 2 + [comes_late] * 2 + [caught] * 2
    assert {name: x["episodes"] for name, x in server.get("/api/status")["policies"].items()} == episodes


def test_agents_whose_spaces_differ_cannot_be_given_one_policy(play, server, capsys):
    assert play(f"{CROWDS}:Hunt", "--policy-of=hare_0=default") == 1
    assert "for 'hare_0', but [2] for 'wolf_0'" in capsys.readouterr().err
    assert server.get("/api/status")["policies"] == {}


def test_pettingzoos_own_game_plays_by_its_id_and_from_an_export(
    play, server, client_command, tmp_path, capsys
):
    assert play("classic/tictactoe-v3", episodes=5) == 0
    eventually(lambda: server.policy()["episodes"] == 10)
    assert server.policy()["return_mean"] == 0  # An illegal move would cost one player 1, and pay nobody.
    with server.open("/api/export") as response:
        (tmp_path / "bot.onnx").write_bytes(response.read())
    assert (
        client_command(["play", "classic/tictactoe-v3", f"--file={tmp_path / 'bot.onnx'}", "--episodes=2"])
        == 0
    )
    assert capsys.readouterr().out.endswith("return 0.0 over 2 episodes\n")


def brightness(video):
    frames = imageio_ffmpeg.read_frames(str(video))
    next(frames)
    return [round(np.frombuffer(each, np.uint8).mean() / 50) for each in frames]


@pytest.mark.parametrize(
    ("flags", "turns"),
    [
        (("Corridor",), [0, 1, 2, 3]),
        (("Corridor", "--copies=1"), [0, 1, 2, 3]),
        (("corridors", "--env-arg=mode=NextStep"), [0, 1, 2, 3]),
        (("corridors", "--env-arg=mode=SameStep"), [0, 1, 2]),
    ],
)
def test_video_holds_each_frame_of_an_episode_and_overwrites_nothing(flags, turns, play, tmp_path):
    (folder := tmp_path / "-mes vidéos").mkdir()
    (folder / "episode-000007.mp4").write_text("earlier")
    assert play(f"{CROWDS}:{flags[0]}", *flags[1:], f"--video={folder}") == 0
    assert sorted(each.name for each in folder.iterdir()) == ["episode-000007.mp4", "episode-000008.mp4"]
    assert brightness(folder / "episode-000008.mp4") == turns


def test_a_game_from_an_id_is_recorded(play, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert play("CartPole-v1", f"--video={tmp_path}", "--env-arg=max_episode_steps=4") == 0
    assert len(brightness(tmp_path / "episode-000001.mp4")) == 5


def test_watching_shows_only_the_first_game_and_says_what_it_lacks(play, tmp_path, capsys, monkeypatch):
    assert play(f"{CROWDS}:Corridor", "--num-envs=2", "--render", "--env-arg=render_mode=ansi") == 0
    assert [x for x in capsys.readouterr().out.splitlines() if "turn " in x[:5]][:4] == [
        f"turn {n}" for n in range(4)
    ]
    assert play(f"{CROWDS}:Corridor", f"--video={tmp_path}", "--env-arg=render_mode=ansi") == 1
    assert "whose render() returns a frame" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert play(f"{CROWDS}:Corridor", f"--video={tmp_path}") == 1
    assert "pip install imageio-ffmpeg" in capsys.readouterr().err


def test_env_arg_reads_literals_and_leaves_other_text_as_it_is():
    typed = {"3": 3, " -0.5": -0.5, "true": True, "False": False, "None": None, "[1, 2]": [1, 2], "'7'": "7"}
    typed |= {each: each for each in ("4x4", "007", "a=b", "C:\\maps\\new", "", "open('x')")}
    options = make_parser().parse_args(["play", "x", "--file=y", *(f"--env-arg=k={each}" for each in typed)])
    assert options.env_arg == [("k", each) for each in typed.values()]


def test_clients_that_share_a_cap_keep_to_it_together(server, between, join):
    proxy = between(server)
    first, second = join(proxy, max_upload="80kbit"), join(proxy, policy="other")
    second.share_max_upload(first)
    rng = np.random.default_rng(0)
    for client in first, second:
        episode = client.episode()
        for _ in range(2000):
            episode.act(rng.uniform(-1, 1, 4))
    eventually(lambda: min(first.status().steps_sent, second.status().steps_sent) > 600)
    sent = [each for each in proxy.up if each[1] > 500]
    # Over any stretch of time, the cap may be passed by its burst and two frames, each of a quarter second.
    assert sum(size for _, size in sent) <= 10_000 * (sent[-1][0] - sent[0][0] + 0.75)


@pytest.mark.parametrize("replay", ["auto", "off"])
def test_a_thousand_agents_give_long_fragments_and_a_larger_batch(replay, stack, join, received, trained_on):
    settings = "model.hidden=16", "train.epochs=1", "train.minibatch_size=4096", f"train.replay={replay}"
    server = stack.enter_context(Server(*settings, "device=cpu", small=False))
    client, rng = join(server), np.random.default_rng(0)
    episodes = [client.episode() for _ in range(1000)]
    for _ in range(41):
        client.wait_for_learner()
        client.act_batch(episodes, rng.uniform(-1, 1, (1000, 4)))
    eventually(lambda: server.policy()["steps_received"] + client.status().steps_dropped == 40_000)
    eventually(lambda: server.policy()["version"] >= 2)
    assert (server.policy()["steps_dropped"], server.policy()["batch_size"]) == ({}, 16_000)
    # An action that was chosen before a wait for the learner is a version too old after it.
    assert client.status().drop_reasons in ([{}] if replay == "auto" else [{}, {"stale": 1000}])
    assert 40_000 / len(received) > 3
    assert np.mean([each.steps for each in trained_on]) > 12


def test_training_goes_on_after_a_crowd_has_left_in_the_middle_of_its_batch(stack, join):
    server = stack.enter_context(Server("model.hidden=16", "train.epochs=1", "train.replay=off", small=False))
    with join(server) as crowd:
        episodes = [crowd.episode() for _ in range(200)]
        for _ in range(11):
            crowd.wait_for_learner()
            crowd.act_batch(episodes, np.zeros((200, 4)))
    eventually(lambda: server.policy()["steps_queued"] == 2000 and not server.get("/api/status")["clients"])
    single = join(server)
    assert single.wait_for_learner(10)
    play_until(single, lambda: single.status().version)
    assert server.policy()["batch_size"] == 1536
