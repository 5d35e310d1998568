"""The client's side of the protocol, as a state machine with no socket and no clock.

One session spans all of a client's connections, and only the link thread changes it. Game threads read
`policy`, which is replaced whole and never changed in place.

Every upload is kept until the server acknowledges it, and sent again after a reconnect if it never arrived.
"""

import dataclasses
import math
from collections import deque

from rl_client.follower import Follower
from rl_client.outbox import Outbox
from rl_client.policy import Policy
from rl_client.recorder import to_fragments
from rl_shared import fragment
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.messages import Delta, Grant, Hello, Keyframe, Message, Refusal, Upload, Welcome
from rl_shared.spaces import Spaces, describe, width

_MAX_UNACKNOWLEDGED = 64
_MAX_RETURNS_PER_UPLOAD = 256
_UPLOAD_BYTES = 1 << 20
_UPLOAD_S = 0.25
"""Under a cap an upload holds about this much of the link. In a longer one, steps would go stale."""
_MIN_UPLOAD_BYTES = 256


@dataclasses.dataclass
class _Pending:
    upload: Upload
    steps: int
    transmitted: bool = False


class Session:
    def __init__(self, hello: Hello, outbox: Outbox, max_upload_bps: int | None = None) -> None:
        self.policy: Policy | None = None
        self.spaces: Spaces | None = None
        self.follower: Follower | None = None
        self.steps_sent = 0
        self.steps_leaving = 0
        """Taken from the outbox, and not yet written whole to a socket."""
        self._hello = hello
        self._outbox = outbox
        self._sequence = 0
        self._unacknowledged: deque[_Pending] = deque()
        self._waiting_since: float | None = None
        self._upload_steps = 1
        self._budget_bytes = max(_UPLOAD_S * (max_upload_bps or math.inf) / 8, _MIN_UPLOAD_BYTES)
        self._bytes_per_step = 1.0
        self._run: bytes | None = None
        self.disconnect()

    def hello(self) -> Hello:
        return dataclasses.replace(self._hello, holding=self.follower.holding if self.follower else None)

    def fall_back(self) -> None:
        """Acts with the cached policy, if the server has not answered and the cache is for this game."""
        follower, hello = self.follower, self._hello
        if follower is None or self.policy is not None or self._run is not None:
            return
        cached = describe(follower.spaces.observation), describe(follower.spaces.action)
        if (hello.observation_space or cached[0], hello.action_space or cached[1]) == cached:
            self._adopt(follower)
            self.policy = follower.policy()

    def disconnect(self) -> None:
        self._welcome: Welcome | None = None
        self._grant: Grant | None = None
        self._resend: deque[Upload] = deque()
        self._credit = 0

    @property
    def connected(self) -> bool:
        return self._welcome is not None

    @property
    def wants_steps(self) -> bool:
        """Whether a step made now would be uploaded. Any thread may ask."""
        grant, policy = self._grant, self.policy
        if grant is None or policy is None or not self._can_act_for(grant, policy):
            return False
        return len(self._outbox) < min(self._credit, self._outbox.capacity)

    @property
    def drained(self) -> bool:
        return not (self.steps_leaving or len(self._outbox) or self._outbox.has_returns)

    def receive(self, message: Message) -> None:
        match message, self._welcome, self.follower:
            case Refusal(code, reason), _, _:
                raise RefusedError(code, reason)
            case Welcome() as welcome, None, _:
                self._join(welcome)
            case (Delta() | Keyframe()) as weights, Welcome() as welcome, Follower() as follower:
                self._follow(follower, weights, welcome)
            case Grant() as grant, Welcome() as welcome, _:
                self._accept(grant, welcome)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")

    def next_upload(self, now: float, *, flush: bool = False) -> Upload | None:
        """What to send next, if anything. Ask only when the link is free, so that the steps are fresh."""
        if self._resend:
            return self._resend.popleft()
        if self._welcome is None or self._grant is None or len(self._unacknowledged) >= _MAX_UNACKNOWLEDGED:
            return None
        affordable = max(1, self._budget_bytes / self._bytes_per_step)
        most = int(min(self._credit, self._welcome.fragment_steps, self._upload_steps, affordable))
        ready = min(most, len(self._outbox))
        if not (ready or self._outbox.has_returns):
            self._waiting_since = None
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        if not (flush or 0 < ready == most or now - self._waiting_since >= self._welcome.fragment_s):
            return None
        return self._upload(ready)

    def transmitted(self, upload: Upload) -> None:
        for pending in self._unacknowledged:
            if pending.upload is upload:
                self._count_sent(pending)

    def give_up(self, reason: str) -> None:
        """Forgets the unacknowledged uploads, and counts those that never left as dropped."""
        self._outbox.count_dropped(reason, self.steps_leaving)
        self.steps_leaving = 0
        self._unacknowledged.clear()

    def _count_sent(self, pending: _Pending) -> None:
        if not pending.transmitted:
            pending.transmitted = True
            self.steps_leaving -= pending.steps
            self.steps_sent += pending.steps

    def _upload(self, count: int) -> Upload:
        steps = self._outbox.take(count)
        self._credit -= len(steps)
        self._sequence += 1
        self._waiting_since = None
        self.steps_leaving += len(steps)
        returns = self._outbox.take_returns(_MAX_RETURNS_PER_UPLOAD)
        upload = Upload(
            sequence=self._sequence,
            version=self.follower.version if self.follower else 0,
            data=fragment.encode(to_fragments(steps)),
            returns=tuple(total for total, training in returns if training),
            evaluation_returns=tuple(total for total, training in returns if not training),
            skipped=self._outbox.dropped(),
        )
        if steps:
            self._bytes_per_step = len(upload.data) / len(steps)
        self._unacknowledged.append(_Pending(upload, len(steps)))
        return upload

    def _join(self, welcome: Welcome) -> None:
        if welcome.model is not None:
            self.follower = Follower(welcome.run, welcome.model)
        follower = self.follower
        if follower is None or follower.run != welcome.run:
            raise ProtocolError("the welcome to a new run has no model")
        if self._run != welcome.run:
            self._adopt(follower)
        self._welcome = welcome
        self._publish(follower, welcome)

    def _adopt(self, follower: Follower) -> None:
        # A restarted server counts versions afresh, so nothing made for the old run may reach it.
        self.give_up("stale")
        self._run, spaces = follower.run, follower.spaces
        self._outbox.want(follower.run, 0)
        # Named in every later hello, so that a server restarted for another game refuses this client.
        self._hello = dataclasses.replace(
            self._hello, observation_space=describe(spaces.observation), action_space=describe(spaces.action)
        )
        self.spaces = spaces
        # At worst each step is a fragment of its own, and holds two observations.
        step_bytes = 2 * spaces.observation.low.nbytes + 4 * width(spaces.action) + 64
        self._outbox.fit(step_bytes)
        self._upload_steps = max(1, min(fragment.MAX_STEPS, _UPLOAD_BYTES // step_bytes))
        self._bytes_per_step = step_bytes

    def _follow(self, follower: Follower, weights: Delta | Keyframe, welcome: Welcome) -> None:
        try:
            follower.apply(weights)
        except ProtocolError:
            # The game keeps its policy, and the next connection starts again from the seed.
            self.follower = None
            raise
        self._publish(follower, welcome)

    def _publish(self, follower: Follower, welcome: Welcome) -> None:
        # The versions that a late joiner passes through on its way are not worth playing.
        if follower.version >= welcome.version:
            self.policy = follower.policy()

    def _accept(self, grant: Grant, welcome: Welcome) -> None:
        while self._unacknowledged and self._unacknowledged[0].upload.sequence <= grant.ack:
            self._count_sent(self._unacknowledged.popleft())
        if self._grant is None:
            self._resend.extend(pending.upload for pending in self._unacknowledged)
        self._outbox.want(welcome.run, grant.min_version)
        self._credit = max(0, grant.steps - sum(pending.steps for pending in self._unacknowledged))
        self._grant = grant

    def _can_act_for(self, grant: Grant, policy: Policy) -> bool:
        welcome = self._welcome
        return welcome is not None and policy.run == welcome.run and policy.version >= grant.min_version
