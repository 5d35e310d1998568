"""What all connections and HTTP routes share."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rl_server import status
from rl_server.gateway.auth import Auth
from rl_server.gateway.listener import Listener
from rl_server.gateway.uplink import Uplink
from rl_server.runs.manager import RunManager
from rl_server.runs.workers import Workers

MAX_LOST_CLIENTS = 32


class ConnectedClient(Protocol):
    """A game's open connection, as the rest of the gateway sees it on the event loop."""

    def status(self) -> status.Client: ...

    def replace(self) -> None: ...


class LostClients:
    """The latest games that have dropped out and not come back. The event loop owns it."""

    def __init__(self) -> None:
        self.listed: deque[status.LostClient] = deque(maxlen=MAX_LOST_CLIENTS)

    def note_joined(self, client: status.Client) -> None:
        """Takes this client off the list, or else one that it seems to be a restart of."""

        def game(each: status.Client | status.LostClient) -> tuple[str, str]:
            return each.policy, re.sub(r"-\d+$", "", each.name)  # A default name ends in the process id.

        same = [each for each in self.listed if each.id == client.id]
        if found := same or [each for each in self.listed if game(each) == game(client)]:
            self.listed.remove(found[0])

    def forget(self, policy: str) -> list[status.LostClient]:
        """Takes a policy's clients off the list, and returns them."""
        for each in (forgotten := [each for each in self.listed if each.policy == policy]):
            self.listed.remove(each)
        return forgotten


class WorkerThreads:
    """The threads to which the event loop hands connections' slow work.

    Each kind of work has one thread. So a slow disk delays only the uploads of games that record, and
    however many clients there are, one kind of work takes at most one core from training.
    """

    def __init__(self) -> None:
        self.all = Workers("uploads"), Workers("demonstrations"), Workers("detours")
        self.uploads, self.demonstrations, self.detours = self.all

    def close(self) -> None:
        for thread in self.all:
            thread.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class AppState:
    """The gateway's shared objects. The event loop owns it."""

    manager: RunManager
    auth: Auth
    uplink: Uplink
    listener: Listener
    max_clients: int
    learners: Callable[[], list[status.Learner]]
    """Returns the learner processes on Ray."""
    clients: dict[bytes, ConnectedClient] = field(default_factory=dict)
    """The games that are playing, by client id."""
    lost_clients: LostClients = field(default_factory=LostClients)
    workers: WorkerThreads = field(default_factory=WorkerThreads)

    def limits(self) -> status.Limits:
        uplink = self.uplink
        return status.Limits(max_upload_bps=uplink.pacer.bps, max_upload_per_client_bps=uplink.per_client_bps)

    def status(self) -> status.Status:
        return status.Status(
            policies=self.manager.statuses(),
            clients=[each.status() for each in self.clients.values()],
            lost_clients=list(self.lost_clients.listed),
            learners=self.learners(),
            limits=self.limits(),
            error=self.manager.monitor.error,
            forks={name: each.origin for name, each in self.manager.forks.items()},
        )
