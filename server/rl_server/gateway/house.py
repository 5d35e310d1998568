"""What all connections and routes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rl_server.gateway.auth import Auth
from rl_server.gateway.door import Door
from rl_server.gateway.pacing import Uplink
from rl_server.hub import Hub

if TYPE_CHECKING:
    from rl_server.gateway.connection import Connection


@dataclass(frozen=True)
class House:
    hub: Hub
    auth: Auth
    uplink: Uplink
    door: Door
    max_clients: int
    learners: Callable[[], list[dict[str, object]]]
    """Those outside of the server's own process."""
    present: dict[bytes, "Connection"] = field(default_factory=dict)

    def limits(self) -> dict[str, int | None]:
        uplink = self.uplink
        return {"max_upload_bps": uplink.pacer.bps, "max_upload_per_client_bps": uplink.per_client_bps}

    def status(self) -> dict[str, Any]:
        return {
            "policies": {name: run.status(self.hub.problem) for name, run in self.hub.runs.items()},
            "clients": [connection.status() for connection in self.present.values()],
            "learners": self.learners(),
            "limits": self.limits(),
        }
