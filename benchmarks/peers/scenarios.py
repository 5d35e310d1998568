"""The two measurements. Each has a fresh server and a fresh client, and starts once the client has joined."""

import bisect
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers import servers, terms
from benchmarks.peers.children import Children
from tests.support.proxy import Proxy

_POLL_S = 0.2
_JOIN_AND_LAST_CALL_S = 180


@dataclass(frozen=True)
class Contender:
    label: str
    client: str
    """The name of its module here, and of its environment."""
    options: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RealTime:
    step_times_s: list[float]
    share_playing: float
    longest_call_s: float
    peak_bytes: int
    updates: int
    down_bytes_per_update: float | None
    up_bytes_per_step: float | None


def real_time(contender: Contender, environment: Path, seconds: float) -> RealTime:
    """The game at its own pace, behind the slow link."""
    with Children(environment) as children:
        server = servers.start(contender.client, children)
        proxy = children.enter_context(Proxy(server.port, down_bps=terms.DOWN_BPS))
        game, _ = _play(contender, children, server, proxy.port, seconds, "paced")
    # Bytes count until the client's last new weights came, so that no update is counted in part.
    started, until, updates = game["started"], game["version_at"], game["version"]
    down, up = (sum(size for at, size in log if started < at <= until) for log in (proxy.down, proxy.up))
    step_times_s = [at - started for at in game["steps"] if at - started < seconds]
    return RealTime(
        step_times_s=step_times_s,
        share_playing=len(step_times_s) / (terms.FPS * seconds),
        longest_call_s=game["longest_s"],
        peak_bytes=game["peak_bytes"],
        updates=updates,
        down_bytes_per_update=down / updates if updates else None,
        up_bytes_per_step=up / bisect.bisect_right(game["steps"], until) if updates else None,
    )


def flat_out(contender: Contender, environment: Path, seconds: float) -> float | None:
    """Trained steps per second from the first update to the last, with no limit on game or link."""
    with Children(environment) as children:
        server = servers.start(contender.client, children)
        _, trained = _play(contender, children, server, server.port, seconds, "unpaced")
    trained.pop(0, None)
    if len(trained) < 2:
        return None
    first, last = min(trained), max(trained)
    return (last - first) / (trained[last] - trained[first])


def _play(
    contender: Contender, children: Children, server: servers.Server, port: int, seconds: float, pace: str
) -> tuple[dict, dict[int, float]]:
    """Returns the game's own record, and when the server reached each total of trained steps."""
    options, result = {"port": port} | server.credentials | contender.options, children.folder / "result"
    game = children.start("game", contender.client, json.dumps(options), seconds, pace, result)
    trained, deadline = {}, time.monotonic() + seconds + _JOIN_AND_LAST_CALL_S
    while game.poll() is None:
        children.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"{contender.label} hangs")
        trained.setdefault(server.steps_trained(), time.monotonic())
        time.sleep(_POLL_S)
    children.check()
    return json.loads(result.read_text()), trained
