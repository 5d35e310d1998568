import pytest

from rl_server.runs.scores import Scores
from rl_server.storage.counters import ScoreCounters
from rl_shared.protocol.messages import Outcome


@pytest.mark.parametrize(
    ("episodes", "mean"),
    [
        (150 * [(None, 0)] + 50 * [(None, 1)], 0.5),
        (60 * [(3, 0)] + 20 * [(4, 1)], 1),
        (60 * [(3, 0)] + 2 * [(4, 1)], 0.2),
    ],
    ids=["training", "a whole evaluation", "too few to stand alone"],
)
def test_which_episodes_make_the_mean(episodes, mean):
    scores = Scores(ScoreCounters())
    for version, total in episodes:
        scores.add(Outcome(total, version=version, metrics={"won": total}))
    assert (scores.episodes, scores.return_mean, scores.metric_means) == (len(episodes), mean, {"won": mean})
