"""The client's side of the protocol, as a state machine with no socket and no clock.

One session spans all of a client's connections, and only the link thread changes it. Game threads read
`policy`, which is replaced whole and never changed in place.
"""

import dataclasses

from rl_client.acting.policy import Policy
from rl_client.buffer.outbox import Outbox
from rl_client.sync.uploader import Uploader
from rl_client.sync.weight_receiver import WeightReceiver, Weights
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import Grant, Hello, Limit, Message, Receipt, Refusal, Upload, Welcome
from rl_shared.spaces.layout import Spaces

_MAX_UNCONFIRMED = 64


class Session:
    def __init__(self, hello: Hello, outbox: Outbox, max_upload_bps: int | None = None) -> None:
        self.policy: Policy | None = None
        self.spaces: Spaces | None = None
        self.receiver: WeightReceiver | None = None
        self.uploader = Uploader(outbox, max_upload_bps)
        self.finished = False
        """Whether the server has stopped training. It says so only after the last version."""
        self.retry_s = 0.0
        """How long the server has asked this client to wait after losing its connection."""
        self.max_download_bps = hello.max_download_bps
        """Any thread may change it."""
        self._hello = hello
        self._arrivals_ms: list[int] = []
        self._receipt_due = self._receipt_next = False
        self._run: bytes | None = None
        self._played: tuple[bytes, int, bytes, bool] | None = None
        self._welcome: Welcome | None = None

    def hello(self) -> Hello:
        self._hello = dataclasses.replace(self._hello, max_download_bps=self.max_download_bps)
        holding = self.receiver.holding if self.receiver else None
        abilities = dataclasses.replace(self._hello, receipts=True, detours=True, pulses=True)
        return dataclasses.replace(abilities, holding=holding, acknowledged=self.uploader.acknowledged)

    def fall_back(self) -> None:
        """Acts with the cached policy, if the server has brought none and the cache is for this game."""
        receiver, hello = self.receiver, self._hello
        if receiver is None or receiver.version is None or self.connected or self.policy is not None:
            return
        cached = receiver.spaces.descriptions
        if (hello.observation_space or cached[0], hello.action_space or cached[1]) == cached:
            self._adopt(receiver)
            self._play(receiver)

    def disconnect(self) -> None:
        self._welcome, self._arrivals_ms, self._receipt_due = None, [], False
        self.uploader.disconnect()

    @property
    def connected(self) -> bool:
        return self._welcome is not None

    @property
    def caught_up(self) -> bool:
        """Whether this connection has brought the version that was the newest when it began."""
        welcome, version = self._welcome, self.receiver.version if self.receiver else None
        return welcome is not None and version is not None and version >= welcome.version

    @property
    def wants_steps(self) -> bool:
        """Whether a step made now would be uploaded. Any thread may ask."""
        grant, policy = self.uploader.grant, self.policy
        if grant is None or policy is None or policy.run != self._run:
            return False
        return policy.version >= grant.min_version and self.uploader.has_room

    def receive(self, message: Message, now: float) -> None:
        self._arrivals_ms.append(round(1000 * now))
        self._receipt_due |= isinstance(message, Weights) or len(self._arrivals_ms) >= _MAX_UNCONFIRMED
        match message, self._welcome, self.receiver:
            case Refusal() as refusal, _, _:
                raise RefusedError(refusal.code, refusal.printable)
            case Welcome() as welcome, None, _:
                self._join(welcome)
            case _, Welcome(), WeightReceiver() as receiver if isinstance(message, Weights):
                self._follow(receiver, message)
            case Grant() as grant, Welcome() as welcome, _:
                self.uploader.accept(grant, welcome.run)
                self.finished = grant.finished
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")

    def next_message(self, now: float, *, flush: bool = False) -> Receipt | Limit | Upload | None:
        """What to send next, if anything. Ask only when the link is free, so that the steps are fresh."""
        if self._welcome is None:
            return None
        if (bps := self.max_download_bps) != self._hello.max_download_bps:
            self._hello = dataclasses.replace(self._hello, max_download_bps=bps)
            return Limit(bps)
        version = self.receiver.version if self.receiver else None
        # The two take turns, so that on a slow link neither starves the other.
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

    def _join(self, welcome: Welcome) -> None:
        if not (welcome.fragment_steps and welcome.fragment_s >= 0 and 0 <= welcome.memory_grid <= 1):
            raise ProtocolError("the welcome's fragment_steps, fragment_s or memory_grid is out of range")
        if welcome.model is not None:
            self.receiver = WeightReceiver(welcome.run, welcome.model)
        receiver = self.receiver
        if receiver is None or receiver.run != welcome.run:
            raise ProtocolError("the welcome to a new run has no model")
        self._adopt(receiver)
        self._welcome, self.retry_s = welcome, welcome.retry_s
        self._publish(receiver)

    def _adopt(self, receiver: WeightReceiver) -> None:
        if self._run == receiver.run:
            return
        self._run, self.spaces = receiver.run, receiver.spaces
        self.uploader.begin(receiver.run, receiver.spaces, receiver.model.memory)
        # Named in every later hello, so that a server restarted for another game refuses this client.
        observation, action = receiver.spaces.descriptions
        self._hello = dataclasses.replace(self._hello, observation_space=observation, action_space=action)

    def _follow(self, receiver: WeightReceiver, weights: Weights) -> None:
        try:
            receiver.apply(weights)
        except ProtocolError:
            # The game keeps its policy, and the next connection starts again from a keyframe.
            self.receiver = None
            raise
        self._publish(receiver)

    def _publish(self, receiver: WeightReceiver) -> None:
        # The versions that a late joiner passes through on its way are not worth playing.
        if self.caught_up:
            self._play(receiver)

    def _play(self, receiver: WeightReceiver) -> None:
        # With the checksum, since a server that is restored from a backup gives old numbers to new weights.
        if (held := receiver.identity) != self._played:
            self.policy, self._played = receiver.policy(), held
