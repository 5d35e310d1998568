"""A policy's own settings, and the curriculum."""

import pytest
from gymnasium.spaces import Discrete

from rl_server import config
from rl_shared.protocol.messages import Lesson

FILE = """
algo = "appo"
action_space = "Discrete(2)"
[train]
epochs = 3
[policies."Big Boss.v2"]
algo = "ppo"
action_space = "Discrete(5)"
model.hidden = [8]
train = { lr = 0.01, batch_size = 64 }
[[policies.maze.curriculum]]
parameters = { size = 3, name = "easy", start = [0, 1], wind = { min = 0, max = 0.5 } }
metrics = { won = 0.8, deaths = { max = 2 } }
[[policies.maze.curriculum]]
"""


@pytest.fixture
def load(tmp_path):
    def load(*assignments, text=FILE, variables=None):
        (tmp_path / "rl.toml").write_text(text)
        return config.load(tmp_path / "rl.toml", variables, assignments, {"algo": "appo"})

    return load


def test_a_policy_overrides_only_its_own_keys_and_even_a_flag(load):
    settings = load()
    boss, other = settings.for_policy("Big Boss.v2"), settings.for_policy("other")
    assert (boss.algo, boss.model.hidden, boss.train.lr.at(0), boss.train.epochs) == ("ppo", (8,), 0.01, 3)
    assert (other.algo, other.model.hidden, other.train.epochs) == ("appo", (256, 256), 3)
    assert "batch_size" in boss.train.model_fields_set - other.train.model_fields_set


@pytest.mark.parametrize("name", ["Big Boss.v2", '"Big Boss.v2"'])
def test_an_assignment_names_a_policy_with_its_case_and_dots(load, name):
    boss = load(f"Policies.{name}.Train.Batch-Size = 32").for_policy("Big Boss.v2")
    assert (boss.train.batch_size, boss.model.hidden) == (32, (8,))


def test_a_fork_inherits_all_but_the_spaces(load):
    settings = load("policies.heir.train.lr=0.5")
    heir = settings.for_policy("heir", ["Big Boss.v2"])
    assert (heir.model.hidden, heir.train.lr.at(0), heir.train.batch_size) == ((8,), 0.5, 64)
    fixed = [settings.fixed_space(name, "action_space") for name in ("heir", "Big Boss.v2", "default")]
    assert fixed == [None, Discrete(5), Discrete(2)]


def test_lessons_are_read_from_the_file_or_an_assignment(load):
    first, last = load().for_policy("maze").curriculum
    assert first.message(1) == Lesson(1, {"size": 3, "name": "easy", "start": [0, 1]}, {"wind": (0, 0.5)})
    assert first.metrics == {"won": (0.8, float("inf")), "deaths": (-float("inf"), 2)}
    assert (last.parameters, load().curriculum) == ({}, ())
    assert load("curriculum=[{parameters = {a = 1}, return_mean = 2}, {}]").curriculum[0].return_mean == 2


@pytest.mark.parametrize(
    ("assignment", "problem"),
    [
        ("policies.a.port=1", "policies.a.port .* concerns the whole server"),
        ("policies.a.train.lrr=1", "policies.a.train.lrr .* did you mean train.lr"),
        ("policies.a.train.gamma=2", "policies.a.train.gamma = '2' .* less than or equal to 1"),
        ("policies.a=1", "name a policy and then a setting"),
        ("policies..algo=ppo", "1 to 64 printable"),
        ("curriculum.return_mean=1", "two brackets"),
        ("curriculum=easy", "should be a list"),
        ("curriculum=[{}, {}]", "lesson 1 needs return_mean or metrics"),
        ("policies.a.curriculum=[{reward = 1}]", "policies.a.curriculum, lesson 1, reward .* has only param"),
        (
            "curriculum=[{parameters = {a = {min = 2, max = 1}}}]",
            "lesson 1, parameters .*'a' has a min above",
        ),
        ("curriculum=[{parameters = {a = {low = 0, high = 1}}}]", "'a' should be a range"),
        ("curriculum=[{parameters = {a = nan}}]", "'a' should be a number"),
        ("curriculum=[{parameters = {a = 2026-01-01}}]", "'a' should be a number"),
        ("curriculum=[{metrics = {won = 'most'}}]", "lesson 1, metrics, won .* lowest mean"),
    ],
)
def test_a_mistake_is_named(load, assignment, problem):
    with pytest.raises(config.SettingsError, match=problem):
        load(assignment, text="")


def test_a_variable_for_a_policy_is_refused_and_not_ignored(load):
    with pytest.raises(config.SettingsError, match="cannot name a policy"):
        load(variables={"RL_POLICIES_MAZE_TRAIN_LR": "0.1"})
