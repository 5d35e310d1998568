"""The client's side of the protocol, as a state machine with no socket and no clock.

One session spans all of a client's connections, and only the link thread changes it. Game threads read
`policy`, which is replaced whole and never changed in place.
"""

import dataclasses

from rl_client.follower import Follower
from rl_client.outbox import Outbox
from rl_client.policy import Policy
from rl_client.uploader import Uploader
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.layout import Spaces
from rl_shared.messages import Delta, Grant, Hello, Keyframe, Message, Refusal, Upload, Welcome


class Session:
    def __init__(self, hello: Hello, outbox: Outbox, max_upload_bps: int | None = None) -> None:
        self.policy: Policy | None = None
        self.spaces: Spaces | None = None
        self.follower: Follower | None = None
        self.uploader = Uploader(outbox, max_upload_bps)
        self.finished = False
        """Whether the server has stopped training. It says so only after the last version."""
        self._hello = hello
        self._run: bytes | None = None
        self._welcome: Welcome | None = None

    def hello(self) -> Hello:
        return dataclasses.replace(self._hello, holding=self.follower.holding if self.follower else None)

    def fall_back(self) -> None:
        """Acts with the cached policy, if the server has not answered and the cache is for this game."""
        follower, hello = self.follower, self._hello
        if follower is None or self._run is not None:
            return
        cached = follower.spaces.descriptions
        if (hello.observation_space or cached[0], hello.action_space or cached[1]) == cached:
            self._adopt(follower)
            self.policy = follower.policy()

    def disconnect(self) -> None:
        self._welcome = None
        self.uploader.disconnect()

    @property
    def connected(self) -> bool:
        return self._welcome is not None

    @property
    def wants_steps(self) -> bool:
        """Whether a step made now would be uploaded. Any thread may ask."""
        grant, policy = self.uploader.grant, self.policy
        if grant is None or policy is None or policy.run != self._run:
            return False
        return policy.version >= grant.min_version and self.uploader.has_room

    def receive(self, message: Message) -> None:
        match message, self._welcome, self.follower:
            case Refusal(code, reason), _, _:
                raise RefusedError(code, reason)
            case Welcome() as welcome, None, _:
                self._join(welcome)
            case (Delta() | Keyframe()) as weights, Welcome() as welcome, Follower() as follower:
                self._follow(follower, weights, welcome)
            case Grant() as grant, Welcome() as welcome, _:
                self.uploader.accept(grant, welcome.run)
                self.finished = grant.finished
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")

    def next_upload(self, now: float, *, flush: bool = False) -> Upload | None:
        """What to send next, if anything. Ask only when the link is free, so that the steps are fresh."""
        if self._welcome is None:
            return None
        return self.uploader.next(
            self._welcome, self.follower.version if self.follower else 0, now, flush=flush
        )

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
        self._run, self.spaces = follower.run, follower.spaces
        self.uploader.begin(follower.run, follower.spaces, follower.model.memory)
        # Named in every later hello, so that a server restarted for another game refuses this client.
        observation, action = follower.spaces.descriptions
        self._hello = dataclasses.replace(self._hello, observation_space=observation, action_space=action)

    def _follow(self, follower: Follower, weights: Delta | Keyframe, welcome: Welcome) -> None:
        try:
            follower.apply(weights)
        except ProtocolError:
            # The game keeps its policy, and the next connection starts again from version 0.
            self.follower = None
            raise
        self._publish(follower, welcome)

    def _publish(self, follower: Follower, welcome: Welcome) -> None:
        # The versions that a late joiner passes through on its way are not worth playing.
        if follower.version >= welcome.version:
            self.policy = follower.policy()
