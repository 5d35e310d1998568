"""The calls that a game makes on every tick. None of them touches a socket or a file, or waits for one."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from rl_client.acting import inputs
from rl_client.acting.distributions import Distribution
from rl_client.acting.masks import Masks
from rl_client.acting.policy import Policy
from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import PendingStep, Step
from rl_client.errors import ClosedError
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.protocol.messages import DEMONSTRATION, EVALUATION, TRAINING, Outcome
from rl_shared.spaces.layout import Spaces

_NO_MEMORY = np.zeros(0, np.float32)


class EpisodeContext:
    """What all episodes of one game share: how to read its inputs, and how to draw its actions."""

    def __init__(self, spaces: Spaces, rng: np.random.Generator) -> None:
        self.spaces = spaces
        self.inputs = inputs.Inputs(spaces)
        self.masks = Masks(spaces)
        self.distribution = Distribution(spaces)
        self.rng = rng


def generator(seed: int | None) -> np.random.Generator:
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed is {seed!r}, but must be a whole number of 0 or more")
    return np.random.default_rng(seed)


class Episode:
    """One agent's game from start to end. `Client.episode()` makes it; use it from one thread at a time."""

    def __init__(
        self,
        number: int,
        rules: EpisodeContext,
        newest: Callable[[], Policy | None],
        outbox: Outbox | None,
        *,
        training: bool,
        explore: bool,
    ) -> None:
        self._number = number
        self._context = rules
        self._newest = newest
        self._outbox = outbox
        self._rng = rules.rng if explore else None
        self._training = training
        self._kind = TRAINING if training else EVALUATION
        self._policy = newest()
        self._memory: Array = _NO_MEMORY
        self._open: PendingStep | None = None
        self._steps = 0
        self._guessed = False
        """Whether some action was chosen at random, before there was a policy."""
        self._over: str | None = None
        self.total_reward = 0.0

    @property
    def steps(self) -> int:
        """Actions so far, recorded ones included."""
        return self._steps

    def act(self, observation: object, mask: object = None) -> Any:
        """An action from the action space. `mask` has a 1 for each legal choice."""
        seen, legal = self._read(observation, mask)
        outputs, memory = self._think(seen)
        sample, log_prob = self._context.distribution.choose(outputs, legal, self._rng)
        run, version = (None, 0) if self._policy is None else (self._policy.run, self._policy.version)
        self._guessed |= self._policy is None
        self._begin(PendingStep(run, version, seen, memory, legal, sample, log_prob))
        return self._context.distribution.to_action(sample)

    def record(self, observation: object, action: object, mask: object = None) -> None:
        """Takes the place of `act` for an action chosen elsewhere. The server keeps it, to imitate."""
        seen, legal = self._read(observation, mask)
        sample = self._context.distribution.to_sample(self._context.inputs.action(action), legal)
        # The model watches too, so that its memory is right if it takes over.
        self._think(seen)
        self._kind = DEMONSTRATION
        self._begin(PendingStep(None, 0, seen, _NO_MEMORY, legal, sample, 0.0, demonstrated=True))

    def reward(self, value: object) -> None:
        """Adds to the last action's reward. Before the first action, it counts only towards the return."""
        self._require_running()
        amount = inputs.number("reward", value)
        self.total_reward += amount
        if self._open is not None:
            self._open.reward += amount

    def end(
        self, observation: object = None, truncated: bool = False, metrics: Mapping[str, object] | None = None
    ) -> None:
        """Pass `truncated=True` for a time limit, so that the learner does not take it for a defeat.

        The last observation matters only then. `metrics` are the game's own numbers for this episode.
        """
        self._require_running()
        named = {} if metrics is None else inputs.metrics(metrics)
        if observation is None and truncated:
            raise InputError("a truncated episode needs its last observation, to estimate what would follow")
        if observation is not None:
            self._complete(self._context.inputs.observation(observation), terminated=not truncated)
        elif self._open is not None:
            self._complete(self._open.observation, terminated=True)
        policy, self._policy = self._policy, None
        if self._outbox is not None and (policy is not None or self._kind == DEMONSTRATION):
            judged = self._kind == EVALUATION and not self._guessed
            version = policy.version if judged and policy and policy.shared else None
            outcome = Outcome(self.total_reward, self._steps, self._kind, version, named)
            self._outbox.put_outcome(policy.run if policy and self._kind != DEMONSTRATION else None, outcome)
        self._over = "this episode has ended; start another with episode()"

    def abandon(self) -> None:
        """Leaves the episode as if it were cut short: its finished steps are trained on, with no return."""
        self._over = self._over or "this episode was abandoned, or its client closed"
        choice = self._open
        if choice is not None and choice.demonstrated:  # To be imitated, an action needs no outcome.
            self._complete(choice.observation, terminated=False)
        elif choice is not None and self._outbox is not None:
            self._outbox.count_dropped("unfinished")
        self._open = None

    def __del__(self) -> None:
        self.abandon()

    def _require_running(self) -> None:
        if self._over:
            raise ClosedError(self._over)

    def _read(self, observation: object, mask: object) -> tuple[bytes, Array | None]:
        self._require_running()
        return self._context.inputs.observation(observation), self._context.masks.legal(observation, mask)

    def _think(self, seen: bytes) -> tuple[Array, Array]:
        """Runs the model. Returns its output, and what it remembered before."""
        # An evaluation keeps its version, so that its return is that version's score.
        if self._training or self._policy is None:
            self._policy = self._newest()
        policy, layout = self._policy, self._context.spaces.observations
        if policy is None:
            return self._context.distribution.uninformed, _NO_MEMORY
        before = (
            self._memory if len(self._memory) == policy.memory_size else np.zeros(policy.memory_size, "f4")
        )
        outputs, self._memory = policy(layout.flatten(np.frombuffer(seen, layout.dtype)), before)
        return outputs, before

    def _begin(self, choice: PendingStep) -> None:
        self._complete(choice.observation, terminated=False)
        self._open = choice if self._training or choice.demonstrated else None
        self._steps += 1

    def _complete(self, observation: bytes, *, terminated: bool) -> None:
        choice, self._open = self._open, None
        if choice is not None and self._outbox is not None:
            self._outbox.put(Step(self._number, self._steps - 1, choice, observation, terminated))
