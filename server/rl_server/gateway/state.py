"""What all connections and routes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rl_server.gateway.auth import Auth
from rl_server.gateway.listener import Listener
from rl_server.gateway.uplink import Uplink
from rl_server.runs.manager import RunManager

if TYPE_CHECKING:
    from rl_server.gateway.ws.connection import Connection


@dataclass(frozen=True)
class AppState:
    manager: RunManager
    auth: Auth
    uplink: Uplink
    listener: Listener
    max_clients: int
    learners: Callable[[], list[dict[str, object]]]
    """Those outside of the server's own process."""
    present: dict[bytes, "Connection"] = field(default_factory=dict)

    def limits(self) -> dict[str, int | None]:
        uplink = self.uplink
        return {"max_upload_bps": uplink.pacer.bps, "max_upload_per_client_bps": uplink.per_client_bps}

    def status(self) -> dict[str, Any]:
        return {
            "policies": {name: run.status(self.manager.problem) for name, run in self.manager.runs.items()},
            "clients": [connection.status() for connection in self.present.values()],
            "learners": self.learners(),
            "limits": self.limits(),
        }
