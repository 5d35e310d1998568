"""Holds a game's decisions to a steady rate."""

import time

from rl_shared.spaces.real_time import RealTime


class Pace:
    """A steady beat of `fps` steps a second. Call `wait` or `due` before each action. Use it from one thread.

    The beat does not drift with the time that steps take. After a pause it starts again, and does not hurry
    to make up the steps that were missed.
    """

    def __init__(self, fps: float | None) -> None:
        """The first step is due at once. With None, every step is."""
        RealTime.of(fps=fps)  # Raises for an invalid rate.
        self.fps = fps
        self._period_s = 1 / fps if fps else 0.0
        self._due_at = -float("inf")

    def wait(self) -> None:
        """Sleeps until the next step is due. This is for a loop that does nothing but play."""
        while not self.due():
            time.sleep(max(self._due_at - time.perf_counter(), 0))

    def due(self) -> bool:
        """Returns whether to take a step now, without waiting. This is for a game with a frame loop."""
        now = time.perf_counter()
        if now < self._due_at:
            return False
        on_the_beat = self._due_at + self._period_s
        self._due_at = on_the_beat if on_the_beat > now else now + self._period_s
        return True
