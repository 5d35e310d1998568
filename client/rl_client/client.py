"""What a game holds: it joins the link thread, the outbox and the episodes."""

import itertools
import logging
import math
import os
import platform
import secrets
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from gymnasium import Space

from rl_client.acting.policy import Policy
from rl_client.buffer.outbox import Outbox
from rl_client.episode import Episode, EpisodeContext, generator
from rl_client.errors import ClosedError, UnreachableError
from rl_client.sync.cache import Cache
from rl_client.sync.network_thread import Connection
from rl_client.sync.session import Session
from rl_shared.errors import InputError
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import PROTOCOL, Hello
from rl_shared.protocol.rates import parse_rate
from rl_shared.spaces.description import describe
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_CACHE_AFTER_S = 3.0
_TELL_EVERY_S = 0.1
MAX_OPEN_EPISODES = 65_536


@dataclass(frozen=True)
class Status:
    """Every action of a training episode is sent, queued or dropped, once its outcome is known."""

    connected: bool
    version: int | None
    """The version that the game acts with; None until there is one."""
    bytes_sent: int
    bytes_received: int
    steps_sent: int
    steps_queued: int
    steps_dropped: int
    drop_reasons: dict[str, int]
    demonstrations_stored: int
    demonstrations_queued: int
    demonstrations_dropped: int
    finished: bool
    """Whether the server has met its stop condition."""
    error: str | None
    """Why there is no connection."""


class Client:
    """A game's connection to a learner. docs/client.md describes the arguments.

    The constructor waits up to `timeout` seconds for a policy, and nothing waits after that. With `timeout=0`
    it does not wait either, and the game acts at random until the policy arrives.
    """

    def __init__(
        self,
        link: str,
        *,
        token: str | None = None,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        policy: str = "default",
        name: str | None = None,
        max_upload: str | None = None,
        max_download: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        timeout: float | None = 120.0,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        server = Link.parse(link)
        token = find_token(server, token)
        declared = None
        if observation_space is not None and action_space is not None:
            declared = Spaces(observation_space, action_space)
        elif timeout == 0:
            raise InputError("with timeout=0, pass both observation_space and action_space")
        hello = Hello(
            PROTOCOL,
            token,
            client=secrets.token_bytes(16),
            name=f"{platform.node()}-{os.getpid()}" if name is None else str(name),
            policy=str(policy),
            observation_space=None
            if observation_space is None
            else describe(observation_space, "observation_space"),
            action_space=None if action_space is None else describe(action_space, "action_space"),
            max_download_bps=_cap("max_download", max_download),
        )
        folder = platformdirs.user_cache_dir("rl-client", appauthor=False) if cache_dir is None else cache_dir

        rng, upload_bps = generator(seed), _cap("max_upload", max_upload)
        patience_s = _CACHE_AFTER_S if timeout is None else min(_CACHE_AFTER_S, timeout / 2)

        self._numbers = itertools.count()
        self._episodes: weakref.WeakValueDictionary[int, Episode] = weakref.WeakValueDictionary()
        self._closed = False
        self._outbox = Outbox()
        self._session = session = Session(hello, self._outbox, upload_bps)
        self._newest: Callable[[], Policy | None] = lambda: session.policy
        cache = Cache(Path(folder).expanduser(), server.url, hello.policy)
        self._connection = Connection(server, self._session, cache, patience_s)
        if timeout != 0:
            self._wait_for_policy(server.url, timeout, on_progress or (lambda *_: None))
        spaces = declared or self._session.spaces
        assert spaces is not None
        self._context = EpisodeContext(spaces, rng)

    @property
    def observation_space(self) -> Space[Any]:
        return self._context.spaces.observation

    @property
    def action_space(self) -> Space[Any]:
        return self._context.spaces.action

    def episode(self, training: bool = True, explore: bool = True) -> Episode:
        """Starts an episode. Many may be open at once.

        With `training=False` it is an evaluation: it keeps the version that it starts with, and only its
        outcome is reported. `explore=False` takes the likeliest action each time, and is an evaluation too,
        since PPO can learn only from sampled actions.
        """
        self._require_open()
        if len(self._episodes) >= MAX_OPEN_EPISODES:
            self._make_room()
        number = next(self._numbers) % 2**32
        episode = self._episodes[number] = Episode(
            number,
            self._context,
            self._newest,
            self._outbox,
            training=training and explore,
            explore=explore,
        )
        return episode

    def wait_for_learner(self, timeout: float | None = None) -> bool:
        """Blocks while the server wants no more steps; False after `timeout` seconds, or if training is over.

        For simulators that can pause. A real-time game never calls it.
        """
        self._require_open()
        session = self._session
        if session.wants_steps:
            return True
        answered = self._connection.wait_until(lambda: session.wants_steps or session.finished, timeout)
        self._require_open()
        return answered and not session.finished

    def set_max_upload(self, rate: str | None) -> None:
        """Changes the cap on what this client sends. None lifts it."""
        self._session.uploader.max_bps = _cap("max_upload", rate)

    def set_max_download(self, rate: str | None) -> None:
        """Changes the cap on what the server sends to this client. None lifts it."""
        self._session.max_download_bps = _cap("max_download", rate)

    def status(self) -> Status:
        policy, uploader, dropped = self._session.policy, self._session.uploader, self._outbox.dropped()
        return Status(
            connected=self._session.connected,
            version=None if policy is None else policy.version,
            bytes_sent=self._connection.bytes_sent,
            bytes_received=self._connection.bytes_received,
            steps_sent=uploader.steps_sent,
            steps_queued=len(self._outbox) + uploader.steps_leaving,
            steps_dropped=sum(dropped.values()),
            drop_reasons=dropped,
            demonstrations_stored=uploader.demonstrations_stored,
            demonstrations_queued=self._outbox.demonstrations + uploader.demonstrations_leaving,
            demonstrations_dropped=self._outbox.demonstrations_dropped,
            finished=self._session.finished,
            error=self._connection.problem,
        )

    def close(self, timeout: float = 2.0) -> None:
        """Abandons open episodes, gives what is queued `timeout` seconds to leave, and ends the thread."""
        if self._closed:
            return
        self._closed = True
        # valuerefs() copies in one step, so another thread may be starting an episode meanwhile.
        for episode in filter(None, (reference() for reference in self._episodes.valuerefs())):
            episode.abandon()
        self._connection.close(timeout)
        self._session.uploader.close()
        if lost := self._outbox.demonstrations_dropped:
            _log.warning(
                "The server has not confirmed %d recorded steps; close() takes a longer timeout.", lost
            )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError("this client is closed")

    def _make_room(self) -> None:
        for episode in filter(None, (reference() for reference in self._episodes.valuerefs())):
            if episode._over:
                self._episodes.pop(episode._number, None)
        if len(self._episodes) >= MAX_OPEN_EPISODES:
            raise InputError(
                f"{MAX_OPEN_EPISODES:,} episodes are open, which is the limit; end or abandon some"
            )

    def _wait_for_policy(self, url: str, timeout_s: float | None, tell: Callable[[int, int], object]) -> None:
        session, deadline = self._session, time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        try:
            while not self._connection.wait_until(lambda: session.policy is not None, _TELL_EVERY_S):
                cause = "the server or the link is slow; try a longer timeout"
                if download := self._connection.download:
                    tell(*download)
                    cause = "{:,} of its {:,} bytes have come, and the next try goes on there".format(
                        *download
                    )
                if time.monotonic() >= deadline or self._connection.has_ended:
                    cause = self._connection.problem or cause
                    raise UnreachableError(f"no policy from {url} within {timeout_s} s: {cause}")
        except BaseException:
            self.close()
            raise


def find_token(link: Link, given: str | None) -> str:
    if token := (given or link.token or os.environ.get("RL_TOKEN") or "").strip():
        return token
    raise InputError("no token: use the link that the server printed, pass a token, or set RL_TOKEN")


def _cap(name: str, rate: str | None) -> int | None:
    try:
        return None if rate is None else parse_rate(rate)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
