"""Tests how settings are read from flags, variables and a file, and how mistakes are reported."""

from pathlib import Path

import pytest

from rl_server import config
from rl_server.storage.data_folder import DataFolder


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.toml"


def problems(*args, **kwargs):
    with pytest.raises(config.SettingsError) as error:
        config.load(*args, **kwargs)
    return error.value.problems


def test_the_defaults():
    settings = config.load()
    assert (settings.host, settings.port, settings.algo) == ("127.0.0.1", 8765, "ppo")
    assert settings.model.hidden == (256, 256)


def test_flags_override_variables_which_override_the_file(file):
    file.write_text("port = 1\nseed = 1\nhost = 'file'\n[train]\nlr = 0.1\nepochs = 1\nbatch_size = 10")
    variables = {"RL_PORT": "2", "RL_SEED": "2", "RL_TRAIN_LR": "0.2", "RL_TRAIN__EPOCHS": "2", "RL_HOST": ""}
    settings = config.load(file, variables, ["train.lr=3e-1"], {"port": "3", "seed": None})
    assert (settings.host, settings.seed, settings.port) == ("file", 2, 3)
    assert (settings.train.batch_size, settings.train.epochs, settings.train.lr.at(0)) == (10, 2, 0.3)


def test_every_mistake_is_reported_in_one_pass_with_its_source(file):
    file.write_text("max_upload = 256\n[train]\nbatchsize = 64\ngamma = 2")
    variables = {"RL_MAX_UPLAOD": "1Mbit", "RL_ALGO": "dqn", "RL_GAMES_HOME": "another program's"}
    found = problems(
        file, variables, ["lr=0.1", "model.hidden=64,x", "oops"], {"port": "http", "learners": "-2"}
    )
    expected = [
        "RL_MAX_UPLAOD: no such variable; did you mean RL_MAX_UPLOAD?",
        "--set oops: write it as KEY=VALUE",
        f"train.batchsize ({file}): no such setting; did you mean train.batch_size?",
        "lr (--set): no such setting; did you mean train.lr?",
        "port = 'http' (--port): should be a valid integer",
        "algo = 'dqn' (RL_ALGO): should be 'ppo' or 'appo'",
        "learners = '-2' (--learners): should be greater than or equal to 0",
        f"max_upload = 256 ({file}): the rate '256' needs a unit",
        f"train.gamma = 2 ({file}): should be less than or equal to 1",
        "model.hidden = '64,x' (--set): should be a valid integer",
    ]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize("text", ["[64, 32]", "64,32", "64 32", "'[64,32]'", "(64, 32,)"])
def test_a_list_is_read_as_people_type_it(text):
    assert config.load(assignments=[f"model.hidden = {text}"]).model.hidden == (64, 32)


@pytest.mark.parametrize(
    "text", ["[[0, 0.3], [1000, 0.1]]", "'[[0,3e-1],[1e3,.1]]'", "0:0.3, 1_000:0.1", "((0, .3), (1000, .1))"]
)
def test_a_schedule_is_read_as_people_type_it(text, file):
    file.write_text("train.lr = [[0, 0.3], [1_000, 0.1]]")
    schedule = config.load(assignments=[f"train.lr={text}"]).train.lr
    assert schedule == config.load(file).train.lr
    assert [schedule.at(steps) for steps in (0, 500, 1000, 10**9)] == pytest.approx([0.3, 0.2, 0.1, 0.1])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.lr=0,001", "should be a number, or pairs"),
        ("train.lr=[0.001, 0.0001]", "should be a number, or pairs"),
        ("train.lr=[[9, 0.1], [5, 0]]", "rise"),
        ("train.lr=[[0, 0.1], [5, 2]]", "from 0 to 1"),
        ("train.entropy=nan", "from 0 to"),
        ("model.custom=models/net.py:make", "as Python imports it"),
        ("model.hidden=[]", "at least 1"),
        ("stop.steps=1.5", "valid integer"),
    ],
)
def test_a_bad_value_names_the_cause(assignment, message):
    (problem,) = problems(assignments=[assignment])
    assert message in problem


def test_none_lifts_a_cap_that_a_variable_has_set():
    capped = {"RL_MAX_UPLOAD": "8kbit", "RL_MAX_UPLOAD_PER_CLIENT": "2kbit"}
    settings = config.load(environment=capped, flags={"max_upload": "None"})
    assert (settings.max_upload, settings.max_upload_per_client) == (None, 2000)


def test_a_count_may_be_written_with_an_exponent():
    assert config.load(assignments=["stop.steps=1.5e6"]).stop.steps == 1_500_000


@pytest.mark.parametrize("name", ["../../x", "/", "..", "A", "é" * 64, "con"])
def test_a_policys_name_never_chooses_its_folder(name, tmp_path):
    folder = DataFolder(tmp_path).policy(name).latest.parent
    assert folder.resolve().parent == tmp_path / "policies"
    assert folder.name.lower() != DataFolder(tmp_path).policy("a").latest.parent.name


def test_a_file_from_a_windows_editor_reads_like_a_clean_one(file):
    file.write_bytes("\ufeffalgo = 'APPO'\r\ndata-dir = 'données'\r\ntoken = 1234\r\n".encode())
    settings = config.load(file)
    assert (settings.algo, settings.data_dir, settings.token) == ("appo", Path("données"), "1234")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"port = ", "not valid TOML"),
        ("port = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_an_unreadable_file_names_the_cause(file, content, message):
    if content:
        file.write_bytes(content)
    (problem,) = problems(file)
    assert message in problem


@pytest.mark.parametrize("token", ["", "  "])
def test_an_empty_token_does_not_switch_the_check_off(token):
    (problem,) = problems(flags={"token": token})
    assert problem.startswith("token (--token)")


def test_self_play_changes_only_defaults_and_leaves_the_noise_of_numbers_alone():
    def used(*assignments, branches=1, numbers=0):
        train = config.load(assignments=assignments).for_policy("duel").train
        train = train.in_self_play(branches=branches, numbers=numbers)
        return train.epochs, train.gae_lambda, train.entropy.at(0)

    assert used() == (2, 0.7, 0.2)
    assert used(branches=4) == (2, 0.7, 0.1)
    assert used(numbers=1) == used(branches=0, numbers=2) == (2, 0.7, 0.01)
    assert used("train.epochs=8", "policies.duel.train.entropy=0.01") == (8, 0.7, 0.01)
