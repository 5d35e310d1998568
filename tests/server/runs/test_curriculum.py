import pytest

from rl_server import config
from rl_server.runs.run import Run
from rl_shared.errors import InputError
from rl_shared.protocol.messages import EVALUATION, Outcome
from tests.support.learners import small_policy
from tests.support.pair import Pair

LESSONS = "[{return_mean = 1, episodes = 3}, {metrics = {won = 0.5, falls = {max = 1}}, episodes = 2}, {}]"


@pytest.fixture
def run():
    settings = config.load(assignments=[f"curriculum={LESSONS}", "stop.return_mean=5"])
    return Run("default", small_policy(), settings, Pair().store)


def after(run, *totals, **fields):
    for total in totals:
        run.add_outcome(Outcome(total, **{"lesson": run.curriculum.number} | fields))
    return run.curriculum.number


def test_a_lesson_ends_when_all_its_goals_are_met_over_its_own_latest_episodes(run, caplog):
    assert after(run, -9, 1, 1) == 1
    assert after(run, *[9] * 100, lesson=None) == 1
    assert after(run, 9, 9, 9, kind=EVALUATION) == 1
    assert after(run, 1) == 2
    assert after(run, 0, 0, 0, lesson=1, metrics={"won": 1, "falls": 0}) == 2
    assert run.status().return_mean is None
    assert after(run, 0, 0, metrics={"won": 1}) == 2
    assert "waits for the metric 'falls', but the game reports 'won'" in caplog.text
    assert after(run, 0, 0, metrics={"won": 1, "falls": 2}) == 2
    assert after(run, 0, metrics={"won": 0, "falls": 0}) == 3
    assert after(run, *[9] * 200) == 3
    assert [each.lesson for each in run.counters().lesson_changes] == [2, 3]


def test_an_easy_lesson_neither_ends_training_nor_keeps_its_best(run):
    after(run, 9, kind=EVALUATION, version=0)
    run.begin_lesson(2)
    after(run, 9, kind=EVALUATION, version=0, lesson=1)
    assert run.stats.ranking.leader(0, None) is None
    after(run, *[9] * 100)
    run._check_stop()
    assert not run.progress.finished
    run.begin_lesson(3)
    after(run, *[9] * 100)
    run._check_stop()
    assert run.progress.finished
    run.begin_lesson(2)
    assert (run.progress.finished, run.intake.inbox.room > 0) == (None, True)
    with pytest.raises(InputError, match="lessons 1 to 3"):
        run.begin_lesson(4)
