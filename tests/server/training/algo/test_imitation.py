import pytest

from rl_server.training.algo import update
from rl_server.training.interface import ImitationBatch
from tests.support import puzzles
from tests.support.learners import Loop


class Teacher:
    """Plays a puzzle's episode with the actions of `answer(observations so far)`."""

    def __init__(self, episode, answer):
        self._episode, self._answer, self._seen = episode, answer, []
        self.reward, self.end = episode.reward, episode.end

    def act(self, observation):
        self._seen.append(observation)
        self._episode.record(observation, action := self._answer(self._seen))
        return action


def demonstrations(loop, game, answer, episodes):
    for _ in range(episodes):
        game(Teacher(loop.episode(), answer), loop.rng)
    return loop.take(demonstrations=True)


@pytest.mark.parametrize(
    ("game", "answer", "model"),
    [
        (puzzles.mixed, lambda seen: {"say": seen[0]["b"] - 12, "aim": [50 + 40 * seen[0]["a"]]}, "none"),
        (puzzles.recall, lambda seen: seen[0] if seen[-1] == 3 else 0, "lstm"),
    ],
)
def test_a_warm_start_copies_the_teacher_with_no_play_at_all(game, answer, model):
    loop = Loop(game.spaces, "model.hidden=64,64", f"model.memory={model}", "model.memory_size=32")
    shown = demonstrations(loop, game, answer, 600)
    assert (len(loop.outbox), loop.score(game, explore=True) < 0.65) == (0, True)
    loop.train([], ImitationBatch(shown, warm_start_steps=sum(f.steps for f in shown), weight=0))
    assert loop.score(game) > 0.95


@pytest.mark.parametrize("algo", ["ppo", "appo"])
@pytest.mark.parametrize(("weight", "low", "high"), [(1, 0.9, 1), (0, 0, 0.7)])
def test_the_extra_loss_teaches_where_rewards_are_silent_and_enters_no_ratio(
    algo, weight, low, high, monkeypatch
):
    silent, graded = puzzles.guessing(reward=0), puzzles.guessing()
    loop = Loop(silent.spaces, f"algo={algo}", "train.lr=0.01", "train.epochs=8")
    shown = demonstrations(loop, silent, lambda seen: seen[0].argmax(), 100)
    sizes, build = [], getattr(update, f"_{algo}_batch")

    def count_steps(*arguments):
        batch = build(*arguments)
        sizes.append(int(batch["loss_mask"].sum()) if "loss_mask" in batch else len(batch["actions"]))
        return batch

    monkeypatch.setattr(update, f"_{algo}_batch", count_steps)
    for _ in range(12):
        for _ in range(64):
            silent(loop.episode(), loop.rng)
        loop.train(imitation=ImitationBatch(shown, 0, weight))
    assert low <= loop.score(graded, explore=True) <= high
    assert sizes == [64] * 12
