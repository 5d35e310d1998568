"""The policies of one `rl-client play` or `bridge`: clients of a server, or exported files."""

import argparse
import contextlib
import itertools
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence

from rl_client.cli.progress_line import ProgressLine
from rl_client.client import Client
from rl_client.envs.play import paced
from rl_client.errors import UnreachableError
from rl_client.exported import ExportedPolicy
from rl_shared.errors import InputError
from rl_shared.protocol.rates import MIN_BPS, parse_rate
from rl_shared.rollouts.observation_codec import EXACT
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime

_WAIT_SLICE_S = 0.5
_PASSED_ON = "token", "name", "max_upload", "max_download", "cache_dir", "timeout", "invalid", "frames"
_REAL_TIME = "frame_stack", "previous_actions", "fps"

_Latest = Mapping[str, Sequence[float]]
"""The latest returns of each policy."""


class OnlinePlayers:
    """A client for each policy. Together they keep to the caps. Any thread may use it."""

    def __init__(self, options: argparse.Namespace, progress: ProgressLine) -> None:
        self._options, self._progress = options, progress
        self._clients: dict[str, Client] = {}
        """It is replaced, and never changed, so it can be read without the lock."""
        self._lock = threading.Lock()
        self._episode_numbers = itertools.count(1)

    @property
    def has_finished(self) -> bool:
        return not self._options.evaluate and all(x._session.finished for x in self._clients.values())

    def join(self, policies: Mapping[str, Spaces]) -> list[Client | ExportedPolicy]:
        return [self.join_one(name, spaces) for name, spaces in policies.items()]

    def join_one(self, name: str, spaces: Spaces | None) -> Client:
        """A client that this one replaces closes by itself, once no game uses it."""
        client = self._connect(name, spaces)
        with self._lock:
            client.share_max_upload(next(iter(self._clients.values()), client))
            self._clients = self._clients | {name: client}
            self._divide_max_download()
        return client

    def set_caps(self, caps: Mapping[str, str | None]) -> None:
        """Changes `max_upload`, `max_download` or both."""
        with self._lock:
            vars(self._options).update(caps)
            for client in self._clients.values():
                client.set_max_upload(self._options.max_upload)
            self._divide_max_download()

    def next_explores(self) -> bool:
        every = 1 if self._options.evaluate else self._options.evaluate_every
        return not every or next(self._episode_numbers) % every > 0

    def make_ready(self) -> Callable[[], bool]:
        return (
            paced(self._options.fps)
            if self._options.fps or self._options.evaluate
            else self._wait_for_learners
        )

    def describe(self, latest: _Latest) -> str:
        statuses = {name: client.status() for name, client in self._clients.items()}
        if not statuses:
            return ""
        parts = ["connected" if all(each.connected for each in statuses.values()) else "offline"]
        for name, status in statuses.items():
            label = f"{name}: " if len(statuses) > 1 else ""
            parts.append(f"{label}version {status.version}{' (preview)' if status.preview else ''}")
            parts.append(f"return {statistics.fmean(latest[name]):.1f}" if name in latest else "return -")

        def total(counter: str) -> int:
            return sum(getattr(each, counter) for each in statuses.values())

        parts.append(f"steps sent {total('steps_sent'):,} skipped {total('steps_dropped'):,}")
        if repaired := total("values_repaired"):
            parts.append(f"repaired {repaired:,}")
        if (quality := min(each.frame_quality for each in statuses.values())) < EXACT:
            parts.append(f"frame quality {quality}")
        parts.append(f"up {total('bytes_sent') / 1000:,.1f} kB down {total('bytes_received') / 1000:,.1f} kB")
        return "  ".join(parts)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for client in self._clients.values():
                closing.enter_context(client)

    def _divide_max_download(self) -> None:
        clients, total = self._clients, self._options.max_download
        for each in clients.values():
            each.set_max_download(total and f"{max(parse_rate(total) // len(clients), MIN_BPS)}bit")

    def _wait_for_learners(self) -> bool:
        """The game goes at the pace of the slowest policy that still trains."""
        for client in self._clients.values():
            if not (client.wait_for_learner(_WAIT_SLICE_S) or client._session.finished):
                return False
        return not self.has_finished

    def _connect(self, policy: str, spaces: Spaces | None) -> Client:
        """After a timeout it tries again, as long as the first download is making progress."""
        options, progress, progress_seen = self._options, self._progress, set[int]()

        def show(received: int, total: int) -> None:
            progress_seen.add(received)
            progress.show(f"Downloading the policy: {received / total:.0%} of {total / 1000:,.0f} kB")

        given = {name: getattr(options, name) for name in (*_PASSED_ON, *_REAL_TIME)}
        if spaces is not None:
            given |= {"observation_space": spaces.observation, "action_space": spaces.action}
        given |= {"policy": policy, "seed": _seed(options, len(self._clients))}
        if progress.is_terminal:
            progress.show("Joining. A new policy takes some seconds to build.")
        while True:
            progress_seen.clear()
            try:
                return Client(options.server, on_progress=show, **given)
            except UnreachableError:
                if len(progress_seen) < 2:
                    raise


class OfflinePlayers:
    """An exported policy for each file. Any thread may use it."""

    has_finished = False

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._fps = options, options.fps

    def join(self, policies: Mapping[str, Spaces]) -> list[Client | ExportedPolicy]:
        return [self.join_one(file, spaces) for file, spaces in policies.items()]

    def next_explores(self) -> bool:
        return False

    def make_ready(self) -> Callable[[], bool]:
        return paced(self._fps)

    def describe(self, latest: _Latest) -> str:
        parts = []
        for file, returns in latest.items():
            label = f"{file}: " if len(latest) > 1 else ""
            parts.append(f"{label}return {statistics.fmean(returns):.1f} over {len(returns)} episodes")
        return "  ".join(parts)

    def close(self) -> None:
        pass

    def set_caps(self, caps: Mapping[str, str | None]) -> None:
        """Nothing is sent or received, so any cap holds."""

    def join_one(self, file: str, spaces: Spaces | None) -> ExportedPolicy:
        options, game = self._options, (spaces.observation, spaces.action) if spaces else (None, None)
        policy = ExportedPolicy(file, seed=options.seed, invalid=options.invalid)
        own = policy._context.spaces
        # The game may have the critic's fields, as in training, or lack them.
        if policy._trained.game.difference(*game) and (found := own.game.difference(*game)):
            raise InputError("{} is {!s} in this game, but {!s} in {}".format(*found, file))
        stored = own.real_time or RealTime()
        if not (asked := RealTime(options.frame_stack, options.previous_actions)).is_met_by(stored):
            raise InputError(f"{file} was trained with {stored}, not with {asked}")
        # Stacked frames show the same speeds only at the pace that they were trained at.
        self._fps = self._fps or (stored.fps if stored.stacks else None)
        return policy


def _seed(options: argparse.Namespace, number: int) -> int | None:
    """With one seed, two policies would explore in step with each other."""
    return None if options.seed is None else int(options.seed) + number
