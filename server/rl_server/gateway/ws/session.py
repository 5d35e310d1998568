"""The server's side of the protocol for one connection, as a state machine with no socket, disk or clock.

Nothing is queued for a client. When the link is free, `next_message` looks at the run and returns what
matters most at that moment. So a slow client costs no memory, and is never sent an outdated grant.
"""

import enum
import shlex
from dataclasses import replace

from rl_server import status
from rl_server.gateway.ws.league_sender import LeagueSender
from rl_server.gateway.ws.upload_job import UploadJob
from rl_server.gateway.ws.upload_receiver import UploadReceiver
from rl_server.gateway.ws.weight_sender import DetourJob, WeightSender
from rl_server.runs.run import Run
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.link_meter import LinkMeter
from rl_shared.protocol.messages import (
    PROTOCOL,
    Delta,
    Detour,
    Hello,
    Keyframe,
    Limit,
    Message,
    Opponent,
    Receipt,
    SelfPlay,
    Upload,
    Welcome,
)
from rl_shared.rollouts.observation_codec import has_pictures
from rl_shared.spaces.description import build
from rl_shared.spaces.real_time import RealTime

MAX_NAME_LENGTH = 64
_MEMORY_GRID = 2**-7
_FRAGMENT_S, _MEMORY_FRAGMENT_S = 1.0, 5.0
"""A model with memory gets longer fragments, because the memory in each can cost as much as 100 steps."""
_RETRY_SLOT_S = 0.02
"""An outage cuts all clients at once. Each is told a different wait, so that their returns are spread."""


class Turn(enum.Enum):
    """Which kind of message goes next, if several are due.

    A grant goes before weights, so that a client behind a long download stops uploading stale steps. After
    that the two alternate, because on a slow link another grant is always due and would starve the weights.
    """

    WELCOME = enum.auto()
    GRANT = enum.auto()
    WEIGHTS = enum.auto()


class Session:
    """One client's session with a run: `weights` go out and `uploads` come in. The event loop owns it."""

    def __init__(self, hello: Hello, run: Run, other_clients: int = 0) -> None:
        """Raises `RefusedError` if the client's spaces are not the run's."""
        _check_spaces(hello, run)
        self.client, self.name = hello.client, hello.name[:MAX_NAME_LENGTH]
        self.max_download_bps = hello.max_download_bps
        """The cap that the client asks for."""
        self._run, self._sends_receipts, self.meter = run, hello.receipts, LinkMeter()
        holding = hello.holding
        shrinks = hello.images and run.policy.model.shrunk is not None
        # A client that has been upgraded may hold a model that lacks the graph for shrunk images.
        if holding and (
            holding.run != run.id or run.stream.history.contradicts(holding) or shrinks > holding.shrunk
        ):
            holding = None
        self._turn, self._welcome = Turn.WELCOME, _welcome(run, hello, other_clients, with_model=not holding)
        self.weights = WeightSender(
            run.stream,
            run.progress,
            self.meter,
            holding,
            takes_detours=hello.detours,
            takes_previews=hello.previews,
        )
        self.uploads = UploadReceiver(
            run,
            self.client,
            self.name,
            hello.acknowledged,
            confirms=hello.confirmations,
            takes_late=self._welcome.late_steps,
        )
        self._version_at_hello = self.weights.version
        self._league = LeagueSender(run.league) if hello.league else None
        self._takes_lessons, self._lesson = hello.lessons, self._welcome.lesson

    def receive(self, message: Message) -> UploadJob | None:
        """Handles a message. For a new upload it returns a job, whose result goes to `uploads.finish`."""
        match message:
            case Upload():
                return self.uploads.begin(message)
            case Receipt() if self._sends_receipts:
                for at_ms in message.arrivals_ms:
                    self.weights.note_arrival(at_ms / 1000)
            case Limit():
                self.max_download_bps = message.max_download_bps
            case SelfPlay() if self._league is not None:
                self._run.league.start(self._run.intake.inbox.trained)
                self._league.receive(message)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")
        return None

    def next_message(self) -> Message | DetourJob | None:
        """Returns what to send now, if anything. Call `before_write` and `after_write` as it is sent."""
        if self._turn is Turn.WELCOME:
            self._turn = Turn.GRANT
            return self._welcome
        if self.meter.overdue:
            return None
        if self.uploads.confirmations:
            return self.uploads.confirmations.popleft()
        if self._takes_lessons and self._run.curriculum.message != self._lesson:
            self._lesson = self._run.curriculum.message
            return self._lesson
        if self._league is not None and (roster := self._league.next_roster()):
            return roster
        has_weights = self.weights.has_message
        if not (has_weights and self._turn is Turn.WEIGHTS) and (
            grant := self.uploads.next_grant(has_newest_version=self.weights.is_up_to_date)
        ):
            self._turn = Turn.WEIGHTS if has_weights else Turn.GRANT
            return grant
        self._turn = Turn.GRANT
        if has_weights:
            return self.weights.next_message()
        # A past version takes the link only while it is idle, so that it delays a delta by one chunk at most.
        is_idle = self.weights.is_up_to_date and not self.meter.in_flight_bytes
        return self._league.next_chunk() if self._league is not None and is_idle else None

    def before_write(self, message: Message, size: int, now: float, cap_bps: int | None = None) -> None:
        self.meter.cap_bps = cap_bps
        self.meter.sent(now, size if isinstance(message, Delta | Keyframe | Detour | Opponent) else 0)

    def after_write(self, now: float) -> None:
        if not self._sends_receipts:  # Without receipts, only the delay that the caps add can be measured.
            self.weights.note_arrival(now)

    def is_catching_up(self, message: Message) -> bool:
        """Whether this message is older weights, which get a lower priority on the uplink."""
        return isinstance(message, Keyframe | Opponent) or (
            isinstance(message, Delta) and message.version < self._run.stream.version
        )

    def is_waiting_for_link(self) -> bool:
        """Whether weights are on their way, or the client's upload cap is holding steps back."""
        last = self.uploads.last_upload
        return not self.weights.is_up_to_date or self.meter.in_flight_bytes > 0 or bool(last and last.capped)

    def close(self, *, replaced: bool = False) -> None:
        """`replaced` means that the same client already has a newer session."""
        self.weights.close()
        if not replaced:
            self.uploads.close()

    def status(self, address: str, bytes_sent: int, bytes_received: int) -> status.Client:
        uploads, rate = self.uploads, self.meter.rate
        return status.Client(
            id=self.client[:6].hex(),
            name=self.name,
            address=address,
            policy=self._run.name,
            version=uploads.last_upload.version if uploads.last_upload else self._version_at_hello,
            stream="detour" if self.weights.has_detour else "shared",
            link_bps=None if rate is None else round(8 * rate),
            bytes_sent=bytes_sent,
            bytes_received=bytes_received,
            steps_received=uploads.steps_received,
            steps_dropped=dict(uploads.steps_dropped),
            steps_skipped=uploads.steps_skipped,
            frame_quality=uploads.frame_quality,
        )


def _welcome(run: Run, hello: Hello, other_clients: int, *, with_model: bool) -> Welcome:
    train, model = run.settings.train, run.policy.model
    model = model if hello.images else replace(model, shrunk=None)
    sees_pictures = run.settings.model.images != "none" and has_pictures(run.policy.spaces.observations)
    return Welcome(
        PROTOCOL,
        run.id,
        run.stream.version,
        train.fragment_steps,
        train.fragment_s or (_MEMORY_FRAGMENT_S if model.memory else _FRAGMENT_S),
        model=model if with_model else None,
        memory_grid=0 if run.settings.stream.mode == "lossless" else _MEMORY_GRID,
        retry_s=other_clients * _RETRY_SLOT_S,
        confirmations=hello.confirmations,
        late_steps=hello.late_steps and run.replay is not None,
        lossy_images=hello.images and sees_pictures,
        agents=hello.agents and run.intake.inbox.can_grow,
        league=hello.league,
        lesson=run.curriculum.message if hello.lessons else None,
    )


def _check_spaces(hello: Hello, run: Run) -> None:
    given = (None if each is None else build(each) for each in (hello.observation_space, hello.action_space))
    difference = run.policy.spaces.full.difference(*given)
    asked, stored = hello.real_time or RealTime(), run.policy.spaces.real_time or RealTime()
    # Stacked spaces that match are enough, since a game may stack by its own means.
    if not difference and (hello.observation_space or asked.is_met_by(stored)):
        return
    if difference and asked.is_met_by(stored) and stored.is_met_by(asked):
        problem = "{} is {!s} on this client, but {!s} on the server".format(*difference)
        raise RefusedError("spaces", f"{problem}. A policy keeps its first spaces. {_ways_on(run)}")
    problem = f"this client has {asked}, but policy {run.name!r} has {stored}"
    raise RefusedError("spaces", f"{problem}. Pass the same. {_ways_on(run)}")


def _ways_on(run: Run) -> str:
    command = f"rl-server policies fork {shlex.quote(run.name)} NEW"
    return (
        'To start anew, join a new policy, with policy="NEW" or --policy NEW. '
        f"To keep what {run.name!r} has learned, run `{command}` on the server first"
    )
