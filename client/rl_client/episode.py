"""`Episode`, whose methods a game calls on every tick. None of them uses or waits for a socket or a file."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rl_client.acting import inputs
from rl_client.acting.context import EpisodeContext
from rl_client.acting.lessons import Draw
from rl_client.acting.policy import Policy
from rl_client.acting.recorder import Recorder
from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import DEMONSTRATED, Decision, Source, Step, plain_sizes
from rl_client.errors import FORKED, ClosedError
from rl_client.match import SCORES, Match, Result, Side
from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.protocol.messages import DEMONSTRATION, EVALUATION, TRAINING, Outcome
from rl_shared.spaces import images


class _Starter(Protocol):
    """What an episode needs of `episodes.Episodes`."""

    def start(self, side: Side, draw: Draw | None = None) -> "Episode": ...
    def add_opponent(self, match: Match) -> None: ...


class Episode:
    """One agent's play from the start of a game to its end, with its own rewards and model memory.

    Get one from `Client.episode()` or `ExportedPolicy.episode()`. Call `act` at each step, `reward` after it,
    and `end` when the game is over. Use an episode from one thread at a time.

    No call waits for the network. A bad argument raises `InputError` and leaves the episode usable. After
    `end` or `abandon`, further play raises `ClosedError`.
    """

    def __init__(
        self,
        number: int,
        context: EpisodeContext,
        get_policy: Callable[[], Policy | None],
        outbox: Outbox | None,
        *,
        training: bool,
        explore: bool,
    ) -> None:
        self._number = number
        self._context = context
        self._get_policy = get_policy
        self._outbox = outbox
        self._rng = context.rng if explore else None
        self._training = training
        self._kind = TRAINING if training else EVALUATION
        self._policy: Policy | None = None
        self._recorder = context.recorder(())
        self._source: Source = None, 0, ()
        self._memory = b""
        self._pending: Decision | None = None
        """The last action, until the next observation completes its step."""
        self._reward = 0.0
        """What that action has earned so far."""
        self._stacked: tuple[bytes, bytes] | None = None
        """The last stacked observation and the action that followed it, if the policy stacks them."""
        self._steps = 0
        self._acted_at_random = False
        """Whether any action was chosen at random because no policy had arrived."""
        self._closed_reason: str | None = None
        self.total_reward = 0.0
        """The sum of all rewards so far."""
        self._starter: _Starter | None = None
        self._draw, self._is_scored = Draw(None, {}), True
        self._match: Match | None = None
        self._side = 0
        self._use_policy(get_policy())

    @property
    def parameters(self) -> dict[str, Any]:
        """What the server's curriculum asks of this episode, such as a level's size. Empty without one.

        Start the episode first, and then set the game up from these. They do not change while it lasts.
        """
        return self._draw.parameters

    @property
    def version(self) -> int | None:
        """The version of the policy that chose the last action, or None if there has been no policy."""
        return None if self._source[0] is None else self._source[1]

    @property
    def steps(self) -> int:
        """The number of actions so far, from both `act` and `record`."""
        return self._steps

    def act(self, observation: object, mask: object = None) -> Any:
        """Returns the policy's action for this observation, as a member of the action space.

        `mask` has a 1 for each legal choice and a 0 for each illegal one. An `action_mask` entry in a Dict
        observation is applied too. The arguments are copied, so the game may reuse its buffers.
        """
        self._take_newest_policy()
        observation, encoded = self._validate(observation)
        return self._act(encoded, self._context.masks.legal(observation, mask))

    def record(self, observation: object, action: object, mask: object = None) -> None:
        """Records an action that a person or a script chose. Call it instead of `act` for that step.

        The server stores the step as a demonstration, and trains the policy to imitate it. The episode's
        return is then reported separately from those of training and evaluation.
        """
        self._take_newest_policy()
        observation, encoded = self._validate(observation)
        allowed, leaves = self._context.masks.allowed(observation, mask), self._context.inputs.action(action)
        sample = self._context.distribution.to_sample(leaves, allowed)
        legal = self._context.masks.with_idle_branches(allowed)
        # The model runs on recorded steps too, so that its memory is up to date if `act` is called next.
        self._run_model(encoded)
        self._kind = DEMONSTRATION
        decision = (DEMONSTRATED, 0, self._source[2]), encoded, b"", _bytes(legal), sample.tobytes(), 0.0
        self._put(self._advance(decision))
        self._pending = decision  # An evaluation keeps its recorded steps too.
        if self._recorder.stacker is not None:
            self._stacked = encoded, inputs.as_record(leaves)

    def reward(self, value: object) -> None:
        """Adds `value` to the reward for the last action. Call it any number of times between actions.

        A reward before the first action counts only towards `total_reward`.
        """
        self._require_running()
        amount = inputs.number("reward", value, self._context.invalid)
        self.total_reward += amount
        self._reward += amount

    def opponent(self) -> "Episode":
        """Starts an episode for the other side of this game. It never waits.

        The newest version plays it, and then learns from both sides, or else a past version from the league.
        Calling it again adds an episode to that same side. When all the episodes of both sides have ended,
        the side with the higher total reward has won, unless `end` was given a `result`.
        """
        return self._start_beside(1 - self._side)

    def teammate(self) -> "Episode":
        """Starts an episode on this one's side, with the same version and `parameters`."""
        return self._start_beside(self._side)

    def end(
        self,
        observation: object = None,
        truncated: bool = False,
        metrics: Mapping[str, object] | None = None,
        result: Result | None = None,
    ) -> None:
        """Ends the episode, and reports its return to the server.

        Pass `truncated=True` when a time limit stopped the game. The learner then estimates the rewards that
        would have followed, instead of treating the state as terminal. The last `observation` is needed only
        in that case, and is otherwise not looked at.

        `metrics` holds up to 64 of the game's own numbers, such as a score, for the server's status.
        In self-play, `result` is "win", "loss" or "draw" for this episode's side. One episode may give it
        for all.
        """
        self._require_running()
        checked_metrics = {} if metrics is None else inputs.metrics(metrics, self._context.invalid)
        if observation is None and truncated:
            raise InputError("a truncated episode needs its last observation, to estimate what would follow")
        last = self._validate(observation)[1] if truncated else None
        if result is not None:
            self._state_result(result)
        self._complete_step(last, terminated=not truncated)
        policy, self._policy = self._policy, None
        if self._outbox is not None and ((policy and self._is_scored) or self._kind == DEMONSTRATION):
            is_ranked = self._kind == EVALUATION and not self._acted_at_random
            version = policy.version if is_ranked and policy and policy.shared else None
            lesson = self._draw.lesson
            outcome = Outcome(self.total_reward, self._steps, self._kind, version, checked_metrics, lesson)
            self._outbox.put_outcome(policy.run if policy and self._kind != DEMONSTRATION else None, outcome)
        self._close("this episode has ended; start another with episode()", self.total_reward)

    def abandon(self) -> None:
        """Leaves the episode without reporting a return. Its completed steps are still trained on.

        Dropping the last reference to an episode, or closing its client, does the same.
        """
        if not self._closed_reason:
            self._close("this episode was abandoned, or its client closed", None)
        pending = self._pending
        if pending is not None and pending[0][0] is DEMONSTRATED:  # Imitation needs no next observation.
            self._complete_step(None, terminated=False)
        elif pending is not None and self._outbox is not None:
            self._outbox.count_dropped("unfinished")
        self._pending = None

    def __del__(self) -> None:
        self.abandon()

    def _act(self, encoded: bytes, legal: Array | None) -> Any:
        """Does the rest of `act`, given the record that the model sees."""
        outputs, memory = self._run_model(encoded)
        sample, log_prob = self._context.distribution.choose(outputs, legal, self._rng)
        self._acted_at_random |= self._policy is None
        self._put(self._advance((self._source, encoded, memory, _bytes(legal), sample.tobytes(), log_prob)))
        action = self._context.distribution.to_action(sample)
        if self._recorder.stacker is not None:
            self._stacked = encoded, inputs.as_record(self._context.inputs.action(action))
        return action

    def _end_with_any(
        self,
        observation: object,
        truncated: bool,
        metrics: Mapping[str, object] | None,
        result: Result | None = None,
    ) -> None:
        """Does what `end` does, for a caller that has no better last observation to offer.

        If a time limit's is unusable, the learner estimates what would have followed from the one before.
        """
        self._require_running()
        if truncated and self._pending is not None:
            try:
                last: bytes | None = self._validate(observation)[1]
            except InputError as error:
                last, problem = None, f"After a time limit, {error}."
                self._context.invalid.warn_once("last observation", f"{problem} The one before it stands in.")
            self._complete_step(last, terminated=False)
        self.end(metrics=metrics, result=result)

    def _place(self, starter: _Starter, side: Side, draw: Draw) -> None:
        """Completes a new episode."""
        self._starter, self._draw, self._is_scored = starter, draw, side.is_scored
        if side.policy is not None:
            self._use_policy(side.policy)

    def _start_beside(self, side: int) -> "Episode":
        self._require_running()
        assert self._starter is not None
        match = self._own_match()
        with match.lock:
            if side == len(match.sides):
                self._starter.add_opponent(match)
        episode = self._starter.start(match.sides[side], self._draw)
        episode._match, episode._side = match, side
        match.join()
        return episode

    def _own_match(self) -> Match:
        if self._match is None:
            kept = None if self._training else self._policy
            self._match = Match(Side(self._training, self._rng is not None, kept))
        return self._match

    def _state_result(self, result: Result) -> None:
        if not (isinstance(result, str) and result in SCORES):
            raise InputError(f'result is {result!r:.80}, but must be "win", "loss" or "draw"')
        self._own_match().state(self._side, result)

    def _close(self, reason: str, total: float | None) -> None:
        """`total` is None if the episode is abandoned."""
        self._closed_reason = reason
        if self._match is not None and not (self._outbox is not None and self._outbox.is_inherited):
            # A result says something about the versions only if they played the whole game themselves.
            spoils = self._kind == DEMONSTRATION or (total is None and self._steps > 0)
            self._match.leave(self._side, total, spoils=spoils)
        if self._outbox is not None:
            self._outbox.end_episode(self._number)

    def _require_running(self) -> None:
        if self._closed_reason:
            raise ClosedError(self._closed_reason)
        if self._outbox is not None and self._outbox.is_inherited:
            raise ClosedError(FORKED)

    def _validate(self, observation: object) -> tuple[object, bytes]:
        """Returns the fields of the observation that the policy takes, and the record that the model sees."""
        context = self._context
        if context.select is not None:
            observation = context.select(observation)
        return observation, self._recorder.record(context.inputs.observation(observation), self._stacked)

    def _take_newest_policy(self) -> None:
        """An evaluation keeps its version, so that its return is that version's score."""
        self._require_running()
        if (self._training or self._policy is None) and (newest := self._get_policy()) is not self._policy:
            self._use_policy(newest)

    def _use_policy(self, policy: Policy | None) -> None:
        self._policy = policy
        if policy is None:
            return
        if len(self._memory) != 4 * policy.memory_size:
            self._memory = bytes(4 * policy.memory_size)
        if policy.image_sizes != self._recorder.image_sizes:
            self._change_recorder(self._context.recorder(policy.image_sizes))
        self._source = policy.run, policy.version, self._source[2]

    def _change_recorder(self, new: Recorder) -> None:
        """Brings the records that the episode holds to the image sizes of its new policy."""
        old, self._recorder = self._recorder, new
        self._source = *self._source[:2], (sizes := plain_sizes(new.image_sizes))
        if self._stacked is not None:
            self._stacked = images.converted(self._stacked[0], old.layout, new.layout), self._stacked[1]
        if self._pending is not None:
            (run, version, _), observation = self._pending[:2]
            observation = images.converted(observation, old.layout, new.layout)
            self._pending = (run, version, sizes), observation, *self._pending[2:]

    def _run_model(self, observation: bytes) -> tuple[Array, bytes]:
        """Runs the model on one observation. Returns its output, and its memory from before this step."""
        if self._policy is None:
            return self._context.distribution.default_outputs, b""
        memory = self._memory
        outputs, self._memory = self._policy.run_one(self._recorder.layout.flatten_bytes(observation), memory)
        return outputs, memory

    def _advance(self, decision: Decision) -> Step | None:
        """Makes a new action the pending one. Returns the step that its observation completes, if any."""
        pending, reward, position = self._pending, self._reward, self._steps
        self._pending, self._reward, self._steps = decision if self._training else None, 0.0, position + 1
        return pending and (*pending, self._number, position - 1, decision[1], reward, False)

    def _complete_step(self, last_observation: bytes | None, *, terminated: bool) -> None:
        """Puts the episode's last step in the outbox. Without an observation, the step's own stands in."""
        pending, self._pending = self._pending, None
        if pending is not None:
            observation = last_observation or pending[1]
            self._put((*pending, self._number, self._steps - 1, observation, self._reward, terminated))

    def _put(self, step: Step | None) -> None:
        if step is not None and self._outbox is not None:
            self._outbox.put(step)


def _bytes(mask: Array | None) -> bytes | None:
    return None if mask is None else mask.tobytes()
