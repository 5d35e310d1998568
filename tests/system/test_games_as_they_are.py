"""`rl-client play` and `Client` on games that nobody wrote for them, through a real server."""

import gym.spaces as old
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client import Client, InputError, Shrink
from rl_client.envs import registry
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces
from tests.support import zoo
from tests.support.games import play_until
from tests.support.gym_zoo import SEED
from tests.support.server import TOKEN
from tests.support.waiting import eventually

ZOO, GYM_ZOO = "tests.support.zoo", "tests.support.gym_zoo"
IN_A_WORKER = "--targets", "one"


@pytest.fixture
def play(client_command):
    """Runs the command in this process, and returns its exit status."""

    def play(server, game, *flags, episodes=2):
        link = Link(server.url, TOKEN).with_secret()
        return client_command(
            ["play", game, "--server", link, "--episodes", str(episodes), f"--seed={SEED}", *flags]
        )

    return play


@pytest.mark.parametrize("game", ["Gym21", "wrapped_21", "Gym23", "Gym25", "Gym26", "Registered-v0", "made"])
def test_each_generation_of_gym_is_seeded_and_its_time_limit_is_a_truncation(game, serve, play, trained_on):
    server = serve("train.batch_size=6")
    assert play(server, f"{GYM_ZOO}:{game}") == 0
    eventually(lambda: server.policy()["version"] == 1)
    assert [(each.steps, each.terminated) for each in trained_on] == [(3, False), (3, True)]
    assert trained_on[0].observations["f0"][:, 0].tolist() == [0, 1, 2, 3]


def test_gyms_own_cartpole_plays(serve, play):
    server = serve()
    assert play(server, "gym:CartPole-v1") == 0
    eventually(lambda: server.policy()["episodes"] == 2)


def test_gyms_spaces_are_the_same_as_gymnasiums(serve, join):
    seen = old.Dict(
        picture=old.Box(0, 255, (32, 32), np.uint8),
        rest=old.Tuple([old.Discrete(3, start=-1), old.MultiBinary([2, 2]), old.MultiDiscrete([[2, 3]])]),
    )
    same = Dict(
        picture=Box(0, 255, (32, 32), np.uint8),
        rest=Tuple([Discrete(3, start=-1), MultiBinary((2, 2)), MultiDiscrete([[2, 3]])]),
    )
    server = serve()
    client = join(server, None, observation_space=seen, action_space=old.Box(-1, 1, (2,)))
    assert client.episode().act(seen.sample()) in old.Box(-1, 1, (2,))
    assert join(server, Spaces(same, Box(-1, 1, (2,)))).observation_space == client.observation_space == same
    assert Shrink(seen, downscale=2).space == Shrink(same, downscale=2).space
    with pytest.raises(InputError, match="observation_space is a Text"):
        join(server, None, observation_space=old.Text(3), action_space=old.Discrete(2))


@pytest.mark.parametrize(
    "game",
    [
        ("MaskInInfo",),
        ("MaskByMethod",),
        ("MaskInTwoHalves",),
        ("MaskInObservation", "--frame-stack", "2"),
        ("MaskedButtons",),
        ("WrappedByHand",),
        ("Team",),
        ("mask_behind_wrappers",),
        ("mask_behind_wrappers", *IN_A_WORKER),
    ],
    ids=" ".join,
)
def test_a_mask_is_obeyed_wherever_the_game_puts_it_and_reaches_the_learner(game, serve, play, trained_on):
    server = serve("train.batch_size=20")
    assert play(server, f"{ZOO}:{game[0]}", *game[1:], episodes=4) == 0
    eventually(lambda: server.policy()["version"] == 1)
    # Every branch has one legal choice or none, so nothing is left to chance or to learn.
    assert {each for fragment in trained_on for each in fragment.log_probs} == {0}
    assert (server.policy()["last_update"]["entropy"], server.policy()["last_update"]["grad_norm"]) == (0, 0)


@pytest.mark.parametrize(
    ("game", "cause"), [("FewerDoors", "changes the action space"), ("flattened", "removes 'action_mask'")]
)
def test_a_mask_that_a_wrapper_makes_unusable_is_reported_once(game, cause, serve, play, caplog):
    assert play(serve(), f"{ZOO}:{game}") == 0
    assert caplog.text.count(f"A wrapper {cause}") == 1


def test_an_idle_branch_takes_its_first_value_and_the_others_learn(serve, join):
    server = serve("train.lr=0.01")
    client = join(server, Spaces(Discrete(1), MultiDiscrete([3, 4], start=[0, 5])), seed=0)
    alone = [[1, 1, 0], [0, 0, 0, 0]]
    while client.status().version < 8:
        client.wait_for_learner(60)
        episode = client.episode()
        move, target = episode.act(0, mask=alone)
        assert (move < 2, target) == (True, 5)
        episode.reward(move)
        episode.end()
    assert sum(client.episode(training=False).act(0, mask=alone)[0] for _ in range(100)) > 85
    # A person's action may hold anything in a branch that has no effect.
    recorded = client.episode()
    recorded.record(0, [1, 8], mask=alone)
    with pytest.raises(InputError, match="forbidden"):
        recorded.record(0, [2, 5], mask=alone)
    recorded.end()
    eventually(lambda: server.policy()["demonstration_steps"] == 1)


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (("vector", "--num-envs", "2"), "is a vector environment already"),
        (("pettingzoo", "--copies", "1"), "which --copies and --targets cannot run"),
        (("pettingzoo", "--policy-of", "player_9=x"), "the game's agents are player_1, player_2"),
        (("vector", "--policy-of", "agent=x"), "--policy-of needs a PettingZoo game"),
        (("Doors", "--env-arg", "size=3"), "unexpected keyword argument 'size'"),
        (("Foragers",), "gives a reward for each of several agents"),
        (("Batched",), "is a vector environment"),
        (("ByAgent",), "first observation does not fit its spaces: observation must hold numbers"),
        (("DeclaresOtherSpaces",), "observation has shape (4,), but its space has (5,)"),
        (("DeclaresOtherSpaces", "--copies", "1"), "observation has shape (4,), but its space has (5,)"),
    ],
)
def test_a_wrong_kind_of_game_is_refused_before_it_starts_a_policy(game, message, serve, play, capsys):
    server = serve()
    assert play(server, f"{ZOO}:{game[0]}", *game[1:]) == 1
    assert message in capsys.readouterr().err
    assert server.get("/api/status")["policies"] == {}


def test_an_id_is_found_in_the_installed_package_that_registers_it(
    serve, play, tmp_path, monkeypatch, capsys
):
    register = (
        "import gymnasium\ndef register():\n    gymnasium.register({!r}, 'tests.support.zoo:MaskInInfo')\n"
    )
    for package, source, plugins in (
        ("door_env", register.format("Doors-5x-v0") + "register()", ""),
        ("minidoor", register.format("MiniDoor/Hall-v1"), "[gymnasium.envs]\nMiniDoor = minidoor:register"),
    ):
        (tmp_path / f"{package}.py").write_text(source)
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\nRequires-Dist: gymnasium\n")
        (info / "top_level.txt").write_text(package)
        (info / "entry_points.txt").write_text(plugins)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry._KNOWN_PACKAGES, "Maze", ("maze-game", "maze_game.ids"))
    server = serve()
    assert [play(server, each) for each in ("Doors-5x-v0", "MiniDoor/Hall-v1")] == [0, 0]
    eventually(lambda: server.policy()["episodes"] == 4)
    for env_id, advice in ("Gate-v3", "as in my_module:Gate-v3"), ("MazeRun-v1", "pip install maze-game"):
        assert play(server, env_id) == 1
        assert advice in capsys.readouterr().err


@pytest.mark.parametrize("flags", [(), ("--downscale", "2"), IN_A_WORKER], ids=" ".join)
def test_a_finished_games_last_observation_may_hold_anything(flags, serve, play, caplog):
    server = serve()
    assert play(server, f"{ZOO}:EndsOnRubbish", *flags, episodes=4) == 0
    eventually(lambda: (server.policy()["episodes"], server.policy()["steps_received"]) == (4, 20))
    assert [each for each in caplog.records if each.name.startswith("rl_client")] == []


@pytest.mark.parametrize("flags", [(), ("--downscale", "2"), IN_A_WORKER], ids=" ".join)
def test_after_a_time_limit_the_observation_before_stands_in(flags, serve, play, trained_on, caplog):
    server = serve("train.batch_size=20")
    assert play(server, f"{ZOO}:cut_off_on_rubbish", *flags, episodes=4) == 0
    eventually(lambda: server.policy()["version"] == 1)
    assert [(each.steps, each.terminated) for each in trained_on] == [(5, False)] * 4
    assert caplog.text.count("The one before it stands in") == 1


def test_a_game_in_real_time_is_reset_again_once_the_client_has_joined(serve, play, monkeypatch):
    server, policies, reset = serve(), [], zoo.Doors.reset

    def noting(game, **options):
        policies.append(len(server.get("/api/status")["policies"]))
        return reset(game, **options)

    monkeypatch.setattr(zoo.Doors, "reset", noting)
    assert (play(server, f"{ZOO}:MaskInInfo", "--fps=1000", episodes=1), policies) == (0, [0, 1])
    assert (play(server, f"{ZOO}:MaskInInfo", episodes=1), policies) == (0, [0, 1, 1])


def test_a_games_own_loop_may_end_on_anything_too(serve, join):
    server = serve()
    client = join(server)
    for last in (object(), [np.nan] * 4, {"a": 1}):
        episode = client.episode()
        episode.act([0] * 4)
        episode.end(last)
    eventually(lambda: (server.policy()["episodes"], server.policy()["steps_received"]) == (3, 3))


@pytest.mark.parametrize("flags", [(), IN_A_WORKER], ids=" ".join)
def test_play_repairs_misread_values_only_when_asked(flags, serve, play, capsys):
    server = serve()
    assert play(server, f"{ZOO}:Misreads", "--invalid", "repair", *flags) == 0
    assert "repaired 6" in capsys.readouterr().out
    eventually(lambda: (server.policy()["steps_received"], server.policy()["return_mean"]) == (10, 4))
    assert play(server, f"{ZOO}:Misreads") == 1
    assert "observation['gold'][0] is nan" in capsys.readouterr().err


def test_repaired_values_are_counted_warned_of_once_for_each_field_and_trained_on(
    serve, join, trained_on, caplog
):
    server = serve("train.batch_size=3")
    space = Dict(gold=Box(0, 99, (2,)), level=Discrete(10, start=1), shop=MultiDiscrete([5, 5]))
    client = join(server, Spaces(space, Discrete(2)), invalid="repair")
    episode = client.episode()
    for _ in range(3):
        episode.act({"gold": [np.nan, np.inf], "level": -18, "shop": [-1, 7]})
        episode.reward(np.nan)
    episode.end(metrics={"place": np.nan, "wins": 2})
    assert client.status().values_repaired == 3 * 6 + 1
    fields = (
        "observation['gold']",
        "observation['level']",
        "observation['shop']",
        "reward",
        "metrics['place']",
    )
    assert [caplog.text.count(f"Such values of {each} are repaired") for each in fields] == [1] * 5
    eventually(lambda: server.policy()["version"] == 1 and server.policy()["metrics"] == {"wins": 2})
    assert [each.tolist() for each in trained_on[0].observations[0]] == [[0, 99], [0], [0, 4]]
    play_until(client, lambda: client.status().version > 1)
    with pytest.raises(InputError, match="must be 'raise' or 'repair'"):
        Client(server.url, token=TOKEN, invalid="fix")
