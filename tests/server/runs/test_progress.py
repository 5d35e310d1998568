import pytest

from rl_server.config.settings import StopSettings
from rl_server.runs.progress import Progress
from rl_server.runs.scores import Scores
from rl_server.storage.counters import Counters, ScoreCounters
from rl_shared.protocol.messages import Outcome


@pytest.mark.parametrize(
    ("returns", "reached"),
    [
        (99 * [10], None),
        (100 * [10], 10),
        (99 * [1] + [1e9], None),
        (99 * [10] + [1e9], 10),
        (98 * [0] + 2 * [600], 12),
    ],
    ids=["too few", "steady", "one glitch", "a glitch in good play", "a jackpot that came back"],
)
def test_one_huge_return_does_not_meet_the_stop_condition(returns, reached):
    progress, scores = Progress(StopSettings(return_mean=10), Counters()), Scores(ScoreCounters())
    for total in returns:
        scores.add(Outcome(total))
    progress.check_stop(0, scores)
    assert (progress.reached_return, bool(progress.finished)) == (reached, reached is not None)
