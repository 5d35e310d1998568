"""`Client`, which connects a game to a server. It ties together the episodes, outbox and network thread."""

import math
import os
import platform
import secrets
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from gymnasium import Space

from rl_client import batch
from rl_client.acting.context import EpisodeContext, make_rng
from rl_client.acting.invalid import InvalidValues, Mode
from rl_client.acting.policy import Policy, import_onnxruntime
from rl_client.buffer.outbox import Outbox
from rl_client.episode import Episode
from rl_client.episodes import Episodes
from rl_client.errors import FORKED, ClosedError, UnreachableError
from rl_client.match import Side
from rl_client.pace import Pace
from rl_client.sync.cache import Cache
from rl_client.sync.frame_quality import Frames
from rl_client.sync.network_thread import FLUSH_S, NetworkThread
from rl_client.sync.saved_steps import SavedSteps
from rl_client.sync.session import Session
from rl_shared.errors import InputError, RefusedError
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import PROTOCOL, Hello
from rl_shared.protocol.rates import parse_rate
from rl_shared.rollouts.observation_codec import EXACT
from rl_shared.spaces.description import describe
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.old_gym import to_gymnasium
from rl_shared.spaces.real_time import RealTime

_CACHE_FALLBACK_S = 3.0
_PROGRESS_INTERVAL_S = 0.1


@dataclass(frozen=True)
class Status:
    """A snapshot of a client's connection and counters. It is immutable, so any thread may read it.

    Each step of a training episode counts as sent, queued or dropped from the time that its next observation
    is known. Steps from `Episode.record` are counted separately, as demonstrations.
    """

    connected: bool
    """Whether the client is connected to the server and has been accepted."""
    version: int | None
    """The version of the policy that the game acts with, or None until there is one."""
    bytes_sent: int
    bytes_received: int
    steps_sent: int
    """Steps that have been uploaded, with any that an earlier start of the game had left."""
    steps_queued: int
    """Steps that are waiting to be uploaded. After `close()`, those left on disk for the next start."""
    steps_dropped: int
    """Steps that will never be uploaded."""
    drop_reasons: dict[str, int]
    """`steps_dropped` by reason, such as "stale" or "outbox_full". docs/client.md lists the reasons."""
    demonstrations_stored: int
    """Recorded steps that the server has acknowledged, and so has on disk."""
    demonstrations_queued: int
    """Recorded steps that the server has not acknowledged yet."""
    demonstrations_dropped: int
    """Recorded steps that did not fit in the queue, or were still unacknowledged at `close()`."""
    finished: bool
    """Whether the server has met its stop condition and finished training."""
    error: str | None
    """Why the last connection failed or ended, or why the server cannot store recorded steps, or None."""
    returns_dropped: int = 0
    """Ended episodes whose return and metrics were never uploaded, as after a long outage."""
    values_repaired: int = 0
    """Invalid values that `invalid="repair"` has replaced."""
    frame_quality: int = EXACT
    """100 while pictures are uploaded exactly. Anything lower is the quality in use, down to 0."""
    preview: bool = False
    """Whether the game acts with a rough copy of the policy, while a long first download goes on."""


class Client:
    """A game's connection to a training server. Start episodes with `episode()`, and `close()` it at the end.

    The constructor waits for a policy to act with. After that, acting never waits for the network: a
    background thread uploads steps, downloads new versions and reconnects. Any thread may use a client, and a
    `with` block closes it. It also closes once nothing refers to it or to its episodes, and when the program
    exits. A forked child cannot use its parent's client.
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
        invalid: Mode = "raise",
        frame_stack: int = 1,
        previous_actions: int = 0,
        fps: float | None = None,
        frames: Frames = "auto",
    ) -> None:
        """Connects to the server, and returns once there is a policy to act with.

        - `link`: the join link that the server printed.
        - `token`: the access token. The default is the one in `link`, then the `RL_TOKEN` variable.
        - `observation_space`, `action_space`: the game's spaces, from Gymnasium or `gym`. The first client of
          a policy sets them, and later ones must match. The default is the server's.
        - `policy`: the name of the policy to train. Each name is a separate model.
        - `name`: how the server lists this client. The default is the host name and process id.
        - `max_upload`, `max_download`: bandwidth caps, such as "256kbit". The default is no cap.
        - `cache_dir`: where weights and unsent steps are kept, so that a restart sends those, downloads
          only what it missed and can start while the server is down. The default is the user's cache folder.
        - `seed`: seeds the sampling of actions.
        - `timeout`: seconds to wait for the first policy, or None for no limit. With 0 there is no wait: pass
          both spaces, and the game acts at random until the policy arrives.
        - `on_progress`: called with the bytes received and the total, while waiting for a download.
        - `invalid`: "repair" clamps a choice that is out of range and replaces a NaN, where "raise" raises.
        - `frame_stack`, `previous_actions`: how many of the latest observations and actions the model sees.
          The game still passes one observation. A client without spaces does as the policy's first did.
        - `fps`: the steps per second of `pace()`. The first client's goes into the policy's exports.
        - `frames`: "auto" lets pictures lose detail if the link cannot carry them, and "exact" never does.

        Raises `InputError` for a bad argument, `RefusedError` for a wrong token, certificate, protocol
        version or spaces, `InstallationError` if onnxruntime does not load, and `UnreachableError` if no
        policy arrives within `timeout`.
        """
        server = Link.parse(link)
        token = find_token(server, token)
        invalid_values, real_time = InvalidValues(invalid), RealTime.of(frame_stack, previous_actions, fps)
        observation_space, action_space = to_gymnasium(observation_space), to_gymnasium(action_space)
        declared = None
        if observation_space is not None and action_space is not None:
            declared = Spaces(observation_space, action_space).with_real_time(real_time)
            observation_space, real_time = declared.observation, declared.real_time
        elif timeout == 0:
            raise InputError("with timeout=0, pass both observation_space and action_space")
        elif observation_space is not None and real_time and real_time.stacks:
            raise InputError("with frame_stack or previous_actions, pass action_space too")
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
            max_download_bps=parse_cap("max_download", max_download),
            real_time=real_time,
        )
        folder = platformdirs.user_cache_dir("rl-client", appauthor=False) if cache_dir is None else cache_dir

        rng, upload_bps = make_rng(seed), parse_cap("max_upload", max_upload)
        cache_fallback_s = _CACHE_FALLBACK_S if timeout is None else min(_CACHE_FALLBACK_S, timeout / 2)

        import_onnxruntime()
        self._closed = False
        self._outbox = Outbox()
        self._session = session = Session(hello, self._outbox, upload_bps, frames)
        self._get_policy: Callable[[], Policy | None] = lambda: session.policy
        cache = Cache(Path(folder).expanduser(), server.url, hello.policy)
        self._saved = SavedSteps(cache.path.with_suffix(".unsent"), hello.client, self._outbox)
        self._network = NetworkThread(server, session, self._outbox, cache, self._saved, cache_fallback_s)
        if timeout != 0:
            self._wait_for_policy(server.url, timeout, on_progress or (lambda *_: None))
        spaces = declared or self._session.spaces
        assert spaces is not None
        if real_time and not real_time.is_met_by(spaces.real_time):
            self._disconnect(FLUSH_S)
            problem = "the server is too old to stack frames or actions onto its own spaces"
            raise RefusedError("spaces", f"{problem}; pass observation_space and action_space")
        self._fps = real_time.fps if real_time else None
        self._context = EpisodeContext(spaces, rng, invalid_values)
        self._episodes = Episodes(self._context, self._get_policy, self._outbox, session)
        # Every episode refers to the context, so the connection lasts for as long as any of them can play.
        weakref.finalize(self._context, self._network.stop, FLUSH_S).atexit = False

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space that was passed to the constructor, or else the server's."""
        return self._context.spaces.game.observation

    @property
    def action_space(self) -> Space[Any]:
        """The action space that was passed to the constructor, or else the server's."""
        return self._context.spaces.action

    def episode(self, training: bool = True, explore: bool = True) -> Episode:
        """Starts an episode for one agent. Many episodes may be open at once, on any threads.

        For self-play, `opponent()` of the new episode starts the other side.

        `training=False` makes the episode an evaluation, which keeps the version that it starts with and
        reports only its return and metrics. `explore=False` takes the likeliest action at each step. That is
        also an evaluation, because PPO can learn only from sampled actions.
        """
        self._require_open()
        return self._episodes.start(Side(training and explore, explore))

    def act_batch(self, episodes: Iterable[Episode], observations: object, masks: object = None) -> list[Any]:
        """Returns an action for each episode, as their `act` calls would, at a fraction of the cost.

        `observations` is a list, or a batch as a Gymnasium vector environment gives it. So is `masks`, whose
        list may have None for an agent without one. Any open episodes of this client may act together.

        An invalid observation or mask raises `InputError` with its `index`, and no episode takes a step.
        """
        self._require_open()
        return batch.act_batch(self._context, episodes, observations, masks)

    def pace(self) -> Pace:
        """Starts a steady beat at this client's `fps`, or else at that of the policy's first client."""
        stored = self._session.spaces and self._session.spaces.real_time
        return Pace(self._fps or (stored.fps if stored else None))

    def wait_for_learner(self, timeout: float | None = None) -> bool:
        """Blocks until the server wants more steps, and then returns True.

        This is for simulators that can pause, so that they do not compute steps that would be dropped. A
        real-time game never needs to call it.

        Returns False after `timeout` seconds, or at once if training has finished. Raises `RefusedError` if
        the server has refused this client.
        """
        self._require_open()
        session = self._session
        session.uploader.frames.game_can_wait = True
        if session.wants_steps:
            return True
        satisfied = self._network.wait_until(lambda: session.wants_steps or session.finished, timeout)
        self._require_open()
        return satisfied and not session.finished

    def set_max_upload(self, rate: str | None) -> None:
        """Changes the cap on what this client sends, to a rate such as "256kbit". None lifts the cap."""
        self._require_own_process()
        self._session.uploader.schedule.cap.bps = parse_cap("max_upload", rate)

    def share_max_upload(self, other: "Client") -> None:
        """Replaces this client's upload cap by that of `other`, which then holds for both together.

        `set_max_upload` on either changes it for both.
        """
        self._require_own_process()
        if not isinstance(other, Client):
            raise InputError(f"other is a {type(other).__name__}, not a Client")
        self._session.uploader.schedule.cap = other._session.uploader.schedule.cap

    def set_max_download(self, rate: str | None) -> None:
        """Changes the cap on what this client receives, to a rate such as "256kbit". None lifts the cap."""
        self._require_own_process()
        self._session.max_download_bps = parse_cap("max_download", rate)

    def status(self) -> Status:
        """Returns the current state of the connection and the counts of bytes and steps. It does no I/O."""
        policy, uploader, dropped = self._session.policy, self._session.uploader, self._outbox.dropped()
        return Status(
            connected=self._session.connected and not self._outbox.is_inherited,
            version=None if policy is None else policy.version,
            bytes_sent=self._network.connection.bytes_sent,
            bytes_received=self._network.connection.bytes_received,
            steps_sent=uploader.steps_sent,
            steps_queued=uploader.steps_queued + self._saved.own_steps,
            steps_dropped=sum(dropped.values()),
            drop_reasons=dropped,
            demonstrations_stored=uploader.demonstrations_stored,
            demonstrations_queued=self._outbox.demonstrations + uploader.demonstrations_unacknowledged,
            demonstrations_dropped=self._outbox.demonstrations_dropped,
            finished=self._session.finished,
            error=self._network.problem or uploader.unstored.problem or None,
            returns_dropped=self._outbox.outcomes_dropped,
            values_repaired=self._context.invalid.count,
            frame_quality=uploader.frames.quality,
            preview=self._session.plays_preview,
        )

    def close(self, timeout: float = FLUSH_S) -> None:
        """Abandons open episodes, waits up to `timeout` seconds for queued steps to upload, and disconnects.

        Steps that are still unsent stay in the cache folder, for the game's next start. Calling it again, or
        in a forked child, does nothing.
        """
        if self._closed or self._outbox.is_inherited:
            return
        self._closed = True
        self._episodes.abandon_all()
        self._disconnect(timeout)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _disconnect(self, flush_s: float) -> None:
        self._network.stop(flush_s)
        self._network.join()

    def _require_own_process(self) -> None:
        if self._outbox.is_inherited:
            raise ClosedError(FORKED)

    def _require_open(self) -> None:
        self._require_own_process()
        if self._closed:
            raise ClosedError("this client is closed")

    def _wait_for_policy(
        self, url: str, timeout_s: float | None, on_progress: Callable[[int, int], object]
    ) -> None:
        session, deadline = self._session, time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        try:
            while not self._network.wait_until(lambda: session.policy is not None, _PROGRESS_INTERVAL_S):
                cause = "the server or the link is slow; try a longer timeout"
                if download := self._network.download:
                    on_progress(*download)
                    cause = "{:,} of its {:,} bytes have come, and the next try goes on there".format(
                        *download
                    )
                if time.monotonic() >= deadline:
                    if problem := self._network.problem:
                        cause = f"{problem}. Is the server running? `rl-client doctor LINK` checks each step"
                    raise UnreachableError(f"no policy from {url} within {timeout_s} s: {cause}")
        except BaseException:
            self._disconnect(FLUSH_S)
            raise


def find_token(link: Link, given: str | None) -> str:
    """Returns the token to use: the given one, else the join link's, else the `RL_TOKEN` variable."""
    if token := (given or link.token or os.environ.get("RL_TOKEN") or "").strip():
        return token
    advice = "use the join link that the server printed (ws://TOKEN@...), pass a token, or set RL_TOKEN"
    raise InputError(f"no token: {advice}")


def parse_cap(name: str, rate: str | None) -> int | None:
    """Returns bits per second, or None for no cap. `name` is for the error."""
    try:
        return None if rate is None else parse_rate(rate)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
