"""The part of a run that says whether training goes on."""

from rl_server.config.settings import StopSettings
from rl_server.runs.scores import Scores
from rl_server.storage.counters import Counters


class Progress:
    """Whether a run is paused or finished, and how far its warm start has come. The event loop owns it."""

    def __init__(self, stop: StopSettings, stored: Counters) -> None:
        self.paused = False
        self.finished: str | None = None
        """The reason why training is over."""
        self.reached_return = stored.reached
        """The mean return that met `stop.return_mean`. It is kept, so that worse play restarts nothing."""
        self.cloned_steps = stored.cloned
        """The steps of demonstrations that the warm start has seen."""
        self._stop = stop

    def check_stop(
        self, steps_trained: int, training_scores: Scores, *, has_lessons_left: bool = False
    ) -> None:
        """Sets `finished` if a stop condition is met. The return counts only in the last lesson."""
        # One glitch in a reward must not end training.
        stop, recent = self._stop, training_scores.winsorised_mean
        mean = max((each for each in (self.reached_return, recent) if each is not None), default=None)
        if stop.steps is not None and steps_trained >= stop.steps:
            self.finished = f"stop.steps reached, at {steps_trained:,}"
        elif has_lessons_left:
            self.reached_return = None
        elif stop.return_mean is not None and mean is not None and mean >= stop.return_mean:
            self.finished, self.reached_return = f"stop.return_mean reached, at {mean:.6g}", mean
