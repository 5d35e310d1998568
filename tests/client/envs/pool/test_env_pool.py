import os
import re
from types import SimpleNamespace

import pytest

from rl_client import Client, Error, InputError
from rl_client.envs.loading import EnvSpec
from rl_client.envs.play import paced
from rl_client.envs.pool.env_pool import EnvPool
from rl_client.envs.pool.targets import read_targets
from tests.support.prerequisites import needs_windows
from tests.support.troubled import STEPS, call_log, calls, is_running
from tests.support.waiting import eventually

GAME = "tests.support.troubled:Troubled"


@pytest.fixture
def start_pool(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start_pool(*targets, game=GAME, start_timeout_s=120, hang_timeout_s=120):
        specs = {str(target): EnvSpec(game, (target,)) for target in targets}
        pool = EnvPool(specs, 100, start_timeout_s=start_timeout_s, hang_timeout_s=hang_timeout_s)
        stack.callback(pool.close)
        return pool

    return start_pool


@pytest.fixture
def play_until(dead_link, stack, tmp_path):
    def play_until(pool, condition, episodes=None, may_step=lambda: True):
        """Returns the returns, and the client, which acts at random and counts each step."""
        spaces = {"observation_space": pool.observation_space, "action_space": pool.action_space}
        client = stack.enter_context(Client(dead_link, timeout=0, cache_dir=tmp_path, **spaces))

        def pace():
            limiter = paced(20)
            return lambda: limiter() and may_step()

        steps, returns = pool.play(client.episode, pace, episodes), []
        stack.callback(steps.close)
        eventually(lambda: returns.append(next(steps)) or condition(), 120)
        return [total for total in returns if total is not None], client

    return play_until


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        (["12", "34"], [12, 34]),
        (["12,34,", " 56 "], [12, 34, 56]),
        (["12, 34"], [12, 34]),
        (["007", "C:\\a, b.hsc", "é 1", "-5"], ["007", "C:\\a, b.hsc", "é 1", "-5"]),
    ],
)
def test_targets_are_read_as_people_type_them(words, targets):
    assert read_targets(words) == targets


@pytest.mark.parametrize(
    "words",
    [
        ["12", "12"],
        ["12,34", "012"],
        ["a", "b", "a"],
        pytest.param(["C:/a", "c:\\A"], marks=needs_windows),
    ],
)
def test_a_target_named_twice_is_refused(words):
    with pytest.raises(InputError, match="named twice"):
        read_targets(words)


@pytest.mark.parametrize("words", [[""], [str(number) for number in range(257)]])
def test_too_few_or_too_many_targets_are_refused(words):
    with pytest.raises(InputError, match="1 to 256"):
        read_targets(words)


def test_a_game_that_fails_is_cut_short_and_restarted_while_the_others_go_on(start_pool, play_until, caplog):
    causes = {
        "raises": "(?s)it raised.*RuntimeError: the program said no",
        "exits": "status 0",
        "dies": "status 3",
        "gives nan": r"observation\[0\] is nan",
    }
    pool = start_pool(4321, *causes)
    returns, client = play_until(pool, lambda: all(len(calls(".", t, "reset")) > 2 for t in (4321, *causes)))
    assert set(returns) == {STEPS}
    assert client.status().drop_reasons["unfinished"] == len(causes)
    pool.close()

    for target, cause in causes.items():
        (line,) = (line for line in caplog.messages if line.startswith(f"Restarting {target} in 0.5 s"))
        assert re.search(cause, line)
        assert len(calls(".", target, "make")) == 2
    assert [entry["value"] for entry in calls(".", 4321, "make")] == ["4321"]
    entries = [entry for target in (4321, *causes) for entry in call_log(".", target)]
    pids = {entry["pid"] for entry in entries}
    assert len(pids - {os.getpid()}) == len({(entry["pid"], entry["thread"]) for entry in entries}) == 9
    assert len({entry["value"] for entry in entries if entry["call"] == "reset"} - {None}) == 9
    assert all(call_log(".", target)[-1]["call"] == "close" for target in (4321, *causes))
    assert not any(is_running(".", pid) for pid in pids)


def test_a_game_that_hangs_is_ended_with_the_program_that_it_launched(start_pool, play_until, caplog):
    target = "launches and hangs"
    pool = start_pool(target, hang_timeout_s=5)
    play_until(pool, lambda: len(calls(".", target, "reset")) > 2)
    assert any("step did not return within 5 s" in line for line in caplog.messages)
    first, second = (entry["pid"] for entry in calls(".", target, "make"))
    eventually(lambda: not (is_running(".", first) or is_running(".", f"{first}-program")))
    assert is_running(".", f"{second}-program")


def test_a_game_that_cannot_join_in_is_tried_ever_more_slowly(start_pool, play_until, caplog):
    def waits():
        return re.findall(r"Restarting missing in (\S+) s", caplog.text)

    play_until(
        start_pool("missing", "steady"), lambda: len(waits()) >= 3 and len(calls(".", "steady", "reset")) > 1
    )
    assert waits()[:3] == ["0.5", "1", "2"]


def test_games_with_different_spaces_are_not_mixed(start_pool, caplog):
    start_pool("steady", "other")
    eventually(lambda: re.search(r"observation_space.shape is \[\d\] in it, but \[\d\] in", caplog.text))


def test_a_mistake_in_naming_the_game_is_not_retried(start_pool):
    with pytest.raises(Error, match=r"too many positional.*called with the target"):
        start_pool(1, game="os:getcwd")


def test_with_no_game_at_all_it_gives_up_and_says_why(start_pool, monkeypatch, caplog):
    # The time runs out as soon as the first failure is known.
    monkeypatch.setattr(
        "rl_client.envs.pool.env_pool.time", SimpleNamespace(monotonic=lambda: 999 * len(caplog.text))
    )
    with pytest.raises(Error, match=r"(?s)no game was made within 120 s.*missing.*no such program"):
        start_pool("missing")


def test_no_more_episodes_start_than_were_asked_for_and_one_cut_short_is_played_again(start_pool, play_until):
    def made(call):
        return sum(len(calls(".", target, call)) for target in ("dies", "steady"))

    pool = start_pool("dies", "steady")
    play_until(
        pool,
        lambda: made("step") == 3 + 2 * STEPS and made("make") == 3,
        episodes=2,
        # Each worker must start one of the two episodes, however late its process is ready.
        may_step=lambda: made("reset") >= 2,
    )
    pool.close()
    assert (made("reset"), made("step")) == (3, 3 + 2 * STEPS)
