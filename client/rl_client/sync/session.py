"""The client's side of the protocol, as a state machine with no socket and no clock."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from rl_client.acting import lessons
from rl_client.acting.opponents import Opponents
from rl_client.acting.policy import Policy
from rl_client.buffer.outbox import Outbox
from rl_client.sync.frame_quality import Frames
from rl_client.sync.league_receiver import LeagueReceiver
from rl_client.sync.uploader import Uploader
from rl_client.sync.weight_receiver import WeightReceiver, Weights
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import (
    Confirmation,
    Delta,
    Grant,
    Hello,
    League,
    Lesson,
    Limit,
    Message,
    Opponent,
    Receipt,
    Refusal,
    SelfPlay,
    Upload,
    Welcome,
)
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime

_MAX_UNCONFIRMED = 64
"""A receipt is due after this many messages, even if none of them held weights."""
_CATCH_UP_BATCH_S = 0.1
"""Missed deltas that arrive within this time are applied together, with one copy and one checksum."""


class Session:
    """The protocol state of one client, across all of its connections. The network thread owns it.

    The game's threads read `policy`, `lesson` and `opponents()`, which are replaced and never changed.
    """

    def __init__(
        self, hello: Hello, outbox: Outbox, max_upload_bps: int | None = None, frames: Frames = "auto"
    ) -> None:
        self.policy: Policy | None = None
        self.lesson: Lesson | None = None
        self.league = LeagueReceiver()
        self.spaces: Spaces | None = None
        self.receiver: WeightReceiver | None = None
        self.uploader = Uploader(outbox, max_upload_bps, frames)
        self.finished = False
        """Whether the server has stopped training. The server reports that only after the last version."""
        self.retry_s = 0.0
        """How long the server has asked this client to wait after losing its connection."""
        self.max_download_bps = hello.max_download_bps
        """The download cap. Any thread may change it, and `next_message` then returns a `Limit`."""
        self._hello = hello
        self._arrivals_ms: list[int] = []
        self._receipt_due = self._receipt_next = False
        self._missed: list[Delta] = []
        self._missed_since = 0.0
        self._run: bytes | None = None
        self._policy_identity: tuple[bytes, int, bytes, bool] | None = None
        self._welcome: Welcome | None = None

    def hello(self) -> Hello:
        """Returns the first message for a new connection."""
        self._hello = dataclasses.replace(self._hello, max_download_bps=self.max_download_bps)
        holding = self.receiver.holding if self.receiver else None
        with_features = dataclasses.replace(
            self._hello,
            receipts=True,
            detours=True,
            previews=True,
            pulses=True,
            confirmations=True,
            late_steps=True,
            images=True,
            agents=True,
            league=True,
            lessons=True,
        )
        return dataclasses.replace(with_features, holding=holding, acknowledged=self.uploader.acknowledged)

    def opponents(self) -> Opponents:
        self.league.is_used = True
        return self.league.opponents

    def use_cached_policy(self, load_more: Callable[[], None] = lambda: None) -> None:
        """Starts acting with the cached weights, if there is no policy or connection and the spaces match.

        `load_more` is called just before, so that the first episode has its lesson and its opponents.
        """
        receiver, hello = self.receiver, self._hello
        if receiver is None or receiver.version is None or self.connected or self.policy is not None:
            return
        cached, asked = receiver.spaces.descriptions, hello.real_time or RealTime()
        wanted = hello.observation_space or cached[0], hello.action_space or cached[1]
        if wanted == cached and (hello.observation_space or asked.is_met_by(receiver.spaces.real_time)):
            self._switch_run(receiver)
            load_more()
            self._set_policy(receiver)

    def disconnect(self) -> None:
        """Clears the state of the connection that has ended. Weights and unacknowledged uploads are kept."""
        self._welcome, self._arrivals_ms, self._receipt_due = None, [], False
        self._missed = []
        self.uploader.disconnect()
        self.league.disconnect()

    @property
    def connected(self) -> bool:
        return self._welcome is not None

    @property
    def caught_up(self) -> bool:
        """Whether the client is connected, and has reached the version that the `Welcome` named."""
        welcome, version = self._welcome, self.receiver.version if self.receiver else None
        return welcome is not None and version is not None and version >= welcome.version

    @property
    def plays_preview(self) -> bool:
        """Whether the policy is a rough copy, while the exact one downloads. Any thread may read it."""
        receiver = self.receiver
        return receiver is not None and receiver.is_preview

    @property
    def wants_steps(self) -> bool:
        """Whether a step played now would be uploaded. Any thread may read it."""
        grant, policy = self.uploader.grant, self.policy
        if grant is None or policy is None or policy.run != self._run:
            return False
        return policy.version >= grant.min_version and self.uploader.schedule.has_room

    def receive(self, message: Message, now: float) -> list[Weights]:
        """Handles a message that arrived at `now`, and returns the weights that have been applied with it.

        May raise `RefusedError` or `ProtocolError`.
        """
        self._arrivals_ms.append(round(1000 * now))
        self._receipt_due |= (
            isinstance(message, Weights | Opponent) or len(self._arrivals_ms) >= _MAX_UNCONFIRMED
        )
        match message, self._welcome, self.receiver:
            case Refusal() as refusal, _, _:
                raise RefusedError(refusal.code, refusal.printable)
            case Welcome() as welcome, None, _:
                self._handle_welcome(welcome)
            case _, Welcome() as welcome, WeightReceiver() as receiver if isinstance(message, Weights):
                return self._apply_weights(receiver, message, welcome.version, now)
            case Grant() as grant, Welcome() as welcome, _:
                self.uploader.accept(grant, welcome)
                self.finished = grant.finished
            case Confirmation() as answer, Welcome(), _:
                self.uploader.confirm(answer, now)
            case Lesson() as lesson, Welcome(), _:
                self.lesson = lessons.checked(lesson)
            case League() as roster, Welcome(league=True), WeightReceiver() as receiver:
                with self._discarding_bad_weights():
                    self.league.set_roster(roster, receiver)
            case Opponent() as chunk, Welcome(league=True), WeightReceiver() as receiver:
                self.league.add_chunk(chunk, receiver)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")
        return []

    def next_message(self, now: float, *, flush: bool = False) -> Receipt | Limit | SelfPlay | Upload | None:
        """Returns the next message to send, or None. With `flush`, steps do not wait for a full upload.

        Call it only when the connection is ready to send, so that the steps are as fresh as possible.
        """
        if self._welcome is None:
            return None
        if (bps := self.max_download_bps) != self._hello.max_download_bps:
            self._hello = dataclasses.replace(self._hello, max_download_bps=bps)
            return Limit(bps)
        if self._welcome.league and self.receiver and (request := self.league.next_request(self.receiver)):
            return request
        version = self.receiver.version if self.receiver else None
        # Uploads and receipts alternate, so that on a slow connection neither starves the other.
        if not (self._receipt_due and self._receipt_next) and (
            upload := self.uploader.next(self._welcome, version or 0, now, flush=flush)
        ):
            self._receipt_next = True
            return upload
        if not self._receipt_due:
            return None
        arrivals_ms, self._arrivals_ms = tuple(self._arrivals_ms), []
        self._receipt_due = self._receipt_next = False
        return Receipt(arrivals_ms)

    def _handle_welcome(self, welcome: Welcome) -> None:
        if not (welcome.fragment_steps and welcome.fragment_s >= 0 and 0 <= welcome.memory_grid <= 1):
            raise ProtocolError("the welcome's fragment_steps, fragment_s or memory_grid is out of range")
        self.lesson = lessons.checked(welcome.lesson)
        if welcome.model is not None:
            self.league.forget()
            self.receiver = WeightReceiver(welcome.run, welcome.model)
        receiver = self.receiver
        if receiver is None or receiver.run != welcome.run:
            raise ProtocolError("the welcome to a new run has no model")
        self._switch_run(receiver)
        self.uploader.frames.welcome(takes_lossy=welcome.lossy_images)
        self._welcome, self.retry_s = welcome, welcome.retry_s
        self._set_policy_if_caught_up(receiver)

    def _switch_run(self, receiver: WeightReceiver) -> None:
        if self._run == receiver.run:
            self.uploader.set_spaces(receiver.shrunk_spaces, receiver.model.memory)
            return
        self._run, self.spaces = receiver.run, receiver.spaces
        self.league.forget()
        self.uploader.begin(receiver.run, receiver.shrunk_spaces, receiver.model.memory)
        # Every later hello names these spaces, so that a server restarted for another game refuses this
        # client.
        observation, action = receiver.spaces.descriptions
        real_time = self._hello.real_time if self._hello.observation_space else receiver.spaces.real_time
        self._hello = dataclasses.replace(
            self._hello, observation_space=observation, action_space=action, real_time=real_time
        )

    def _apply_weights(
        self, receiver: WeightReceiver, weights: Weights, goal: int, now: float
    ) -> list[Weights]:
        if isinstance(weights, Delta):
            self._missed_since = self._missed_since if self._missed else now
            self._missed.append(weights)
            can_wait = weights.version < goal and not self.league.lacks(weights.version)
            if can_wait and now - self._missed_since < _CATCH_UP_BATCH_S:
                return []
        deltas, self._missed = self._missed, []
        others = [] if isinstance(weights, Delta) else [weights]
        with self._discarding_bad_weights():
            if deltas:
                receiver.replay(deltas)
            for each in others:
                receiver.apply(each)
            self.league.note_weights(receiver)
        self._set_policy_if_caught_up(receiver)
        return [*deltas, *others]

    def _set_policy_if_caught_up(self, receiver: WeightReceiver) -> None:
        # The game does not act with the outdated versions that the client passes while it catches up.
        if self.caught_up:
            self._set_policy(receiver)

    def _set_policy(self, receiver: WeightReceiver) -> None:
        # The identity includes the checksum, because a server restored from a backup reuses version numbers.
        with self._discarding_bad_weights():
            if (identity := receiver.identity) != self._policy_identity:
                self.policy, self._policy_identity = receiver.policy(), identity

    @contextlib.contextmanager
    def _discarding_bad_weights(self) -> Iterator[None]:
        try:
            yield
        except ProtocolError:
            # The game keeps its policy, and the next connection starts again from a keyframe.
            self.receiver = None
            raise
