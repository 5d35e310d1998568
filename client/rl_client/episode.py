"""The calls that a game makes on every tick. None of them touches a socket or a file, or waits for one."""

from typing import Any

import numpy as np

from rl_client import inputs
from rl_client.distributions import Distribution
from rl_client.errors import ClosedError
from rl_client.outbox import Outbox
from rl_client.recorder import Choice, Step
from rl_client.session import Session
from rl_shared.packing import Array


class Episode:
    """One game from start to end. `Client.episode()` makes it; use it from one thread at a time."""

    def __init__(
        self,
        number: int,
        session: Session,
        outbox: Outbox,
        checks: inputs.Inputs,
        distribution: Distribution,
        rng: np.random.Generator | None,
        *,
        training: bool,
    ) -> None:
        self._number = number
        self._session = session
        self._outbox = outbox
        self._checks = checks
        self._distribution = distribution
        self._rng = rng
        self._training = training
        self._open: Choice | None = None
        self._run: bytes | None = None
        self._position = 0
        self._over: str | None = None
        self.total_reward = 0.0

    def act(self, observation: object, mask: object = None) -> Any:
        """An action from the action space. `mask` has a 1 for each legal choice of a Discrete."""
        self._require_running()
        seen, legal = self._checks.observation(observation), self._checks.mask(mask)
        policy = self._session.policy
        outputs = self._distribution.uninformed if policy is None else policy(seen)
        sample, log_prob = self._distribution.choose(outputs, legal, self._rng)
        self._run, version = (None, 0) if policy is None else (policy.run, policy.version)
        if self._training:
            self._complete(seen, terminated=False)
            self._open = Choice(self._run, version, seen, legal, sample, log_prob)
        return self._distribution.to_action(sample)

    def reward(self, value: object) -> None:
        """Adds to the last action's reward. Before the first action, it counts only towards the return."""
        self._require_running()
        amount = inputs.reward(value)
        self.total_reward += amount
        if self._open is not None:
            self._open.reward += amount

    def end(self, observation: object, truncated: bool = False) -> None:
        """Pass `truncated=True` for a time limit, so that the learner does not take it for a defeat."""
        self._require_running()
        self._complete(self._checks.observation(observation), terminated=not truncated)
        self._outbox.put_return(self._run, self.total_reward, training=self._training)
        self._over = "this episode has ended; start another with client.episode()"

    def abandon(self) -> None:
        """Leaves the episode as if it were cut short: its finished steps are trained on, with no return."""
        self._over = self._over or "this episode was abandoned, or its client closed"
        if self._open is not None:
            self._open = None
            self._outbox.count_dropped("unfinished")

    def __del__(self) -> None:
        self.abandon()

    def _require_running(self) -> None:
        if self._over:
            raise ClosedError(self._over)

    def _complete(self, observation: Array, *, terminated: bool) -> None:
        choice, self._open = self._open, None
        if choice is not None:
            self._outbox.put(Step(self._number, self._position, choice, observation, terminated))
            self._position += 1
