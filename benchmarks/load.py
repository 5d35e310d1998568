"""What a crowd, a flood and endless reconnects do to the server's memory, threads, sockets and answers.

Also what the dashboard costs, which needs Chromium. All over TLS. Ten real clients play the duel through a
slow link, and the crowd plays CartPole. The clients run at the lowest priority, since they would have
machines of their own.
"""

import argparse
import asyncio
import contextlib
import http.client
import itertools
import json
import logging
import math
import multiprocessing
import os
import ssl
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from websockets.sync.client import connect

from benchmarks import duel, results
from benchmarks.crowd import SPACES, StandIn, steps
from benchmarks.footprint import footprint
from rl_client import Client
from rl_client.envs.play import paced
from rl_server.cli.processes import Processes
from rl_server.storage.data_folder import DataFolder
from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import PROTOCOL, Hello, Upload
from tests.support.browser import new_page, sign_in
from tests.support.proxy import HEADERS, SEGMENT, Proxy, total
from tests.support.waiting import eventually

_FPS, _FLOOD_STEPS_PER_S = 10, 40_000
_FLOOD_STEPS, _REAL, _REAL_UPLINK_BPS = 256, 10, 2_560_000


def _real_clients(link: str, cache: Path, played) -> None:
    os.nice(19)
    logging.getLogger("rl_client").setLevel(logging.ERROR)
    # The stand-ins bring no spaces, so a real client starts their policy.
    Client(link, cache_dir=cache, observation_space=SPACES.observation, action_space=SPACES.action).close()
    joined = [Client(link, policy=duel.POLICY, cache_dir=cache / str(n), **duel.SPACES) for n in range(_REAL)]
    players, tick = [duel.rounds(each, seed) for seed, each in enumerate(joined)], paced(_FPS)
    while tick():
        played.value += sum(next(each)[0] for each in players)


def _stand_ins(link: str, count: int, played, cuts: Connection) -> None:
    """Each word from `cuts` cuts them all."""

    async def live() -> None:
        crowd = [StandIn(Link.parse(link), _FPS, played) for _ in range(count)]
        asyncio.get_running_loop().add_reader(cuts, lambda: (cuts.recv(), [each.cut() for each in crowd]))
        await asyncio.gather(*(work for each in crowd for work in (each.stay_connected(), each.play())))

    os.nice(19)
    asyncio.run(live())


def _loop_cpu_s(pid: int) -> float:
    """Of the main thread, which runs the event loop."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def _get(port: int, trust: ssl.SSLContext, path: str, token: str = "") -> dict:
    """On a new connection, so the handshake is part of the time."""
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=trust)) as server:
        server.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        return json.load(server.getresponse())


class Site:
    def __init__(self, processes: Processes) -> None:
        self.played = [multiprocessing.get_context("spawn").Value("q") for _ in range(2)]
        self._processes = processes
        self._trust = ssl.create_default_context(cafile=processes.data_dir / "certificate.pem")

    def get(self, path: str) -> dict:
        return _get(self._processes.port, self._trust, path, self._processes.token)

    def policy(self) -> dict:
        """The stand-ins' policy."""
        return self.get("/api/status")["policies"]["default"]

    def steps(self) -> list[int]:
        """Those played, received and trained on so far, over both policies."""
        policies = self.get("/api/status")["policies"].values()
        counts = (sum(each[key] for each in policies) for key in ("steps_received", "steps_trained"))
        return [sum(each.value for each in self.played), *counts]

    def flood(self, steps_per_s: float, seconds: float) -> None:
        """A client that ignores its grants. Its steps are fresh, so only the inbox's bound keeps them out."""
        tick, until = paced(steps_per_s / _FLOOD_STEPS), time.monotonic() + seconds
        url = f"wss://127.0.0.1:{self._processes.port}"
        with connect(url, ssl=self._trust, proxy=None, ping_interval=None) as raw:
            raw.send(wire.encode(Hello(PROTOCOL, self._processes.token, os.urandom(16), "flood")))
            version, sequence = 0, itertools.count(1)
            while tick() and time.monotonic() < until:
                with contextlib.suppress(TimeoutError):
                    while True:
                        version = getattr(wire.decode(raw.recv(0)), "version", version)
                raw.send(wire.encode(Upload(next(sequence), version, steps(_FLOOD_STEPS, version))))


def _probe(port: int, certificate: Path, pipe: Connection) -> None:
    """In a process of its own, so that it waits for no thread of ours. Answers each word with the waits."""
    trust, waits_ms = ssl.create_default_context(cafile=certificate), []
    while True:
        if pipe.poll(0.1):
            pipe.recv()
            pipe.send(waits_ms)
            waits_ms = []
        asked = time.perf_counter()
        assert _get(port, trust, "/healthz") == {"status": "ok"}
        waits_ms.append(1000 * (time.perf_counter() - asked))


def _phase(site: Site, pids: list[int], probe: Connection, work: Callable[[], object]) -> list[str]:
    def waits_so_far() -> list[float]:
        probe.send(None)
        return probe.recv()

    before, started, _ = site.steps(), time.monotonic(), waits_so_far()
    cpu_s = _loop_cpu_s(pids[0])
    work()
    cpu_s = _loop_cpu_s(pids[0]) - cpu_s
    waits_ms = waits_so_far()
    after, seconds = site.steps(), time.monotonic() - started
    rates = (f"{(new - old) / seconds:,.0f}" for old, new in zip(before, after, strict=True))
    spread = (
        statistics.median(waits_ms),
        statistics.quantiles(waits_ms, n=100, method="inclusive")[-1],
        max(waits_ms),
    )
    return [
        f"{seconds:.0f}",
        "; ".join(rates),
        "; ".join(f"{ms:.0f}" for ms in spread),
        f"{cpu_s / seconds:.1%}",
        *map(footprint, pids),
    ]


def _dashboard(processes: Processes, seconds: float) -> list[str]:
    """What it costs the server's upload, with TLS and TCP/IP headers."""
    with Proxy(processes.port) as proxy, new_page() as page:

        def cost() -> int:
            return total(proxy.down) + HEADERS * sum(math.ceil(size / SEGMENT) for _, size in proxy.down)

        page.goto(f"https://127.0.0.1:{proxy.port}")
        sign_in(page, processes.token)
        page.locator("#policies a", has_text=duel.POLICY).click()
        page.locator("#charts canvas").first.wait_for()
        loaded, points = cost(), len(Site(processes).get(f"/api/history?policy={duel.POLICY}")["steps"])
        page.wait_for_timeout(1000 * seconds)
        return [str(points), f"{loaded / 1000:.0f}", f"{(cost() - loaded) / seconds:.0f}"]


def run(clients: int, reconnects: int, seconds: float) -> list[list[str]]:
    with Processes() as processes:
        processes.start_server("--seed=1", "--set=tls.mode=on", "--set=threads=1")
        site, proxy = Site(processes), processes.enter_context(Proxy(processes.port, up_bps=_REAL_UPLINK_BPS))
        link = f"wss://{processes.token}:{DataFolder(processes.data_dir).address().pin}@127.0.0.1"

        def spawn(target: Callable, *arguments: object) -> int:
            (child := multiprocessing.get_context("spawn").Process(target=target, args=arguments)).start()
            processes.callback(child.join)
            processes.callback(child.kill)
            return child.pid

        probe, far_end = multiprocessing.Pipe()
        spawn(_probe, processes.port, processes.data_dir / "certificate.pem", far_end)
        far_end.close()
        caches, (cuts, cut) = processes.data_dir.parent / "caches", multiprocessing.Pipe(duplex=False)
        real = spawn(_real_clients, f"{link}:{proxy.port}", caches, site.played[0])
        pids = [processes.children["server"].pid, real]

        def twice(name: str, work: Callable[[], object]) -> list[list[str]]:
            return [[name, *_phase(site, pids, probe, work)] for _ in range(2)]

        def are_there(count: int) -> bool:
            time.sleep(0.1)
            return len(site.get("/api/status")["clients"]) == count

        def reconnect(count: int) -> None:
            for _ in range(reconnects // count):
                goal = proxy.connections + _REAL
                if count > _REAL:
                    cut.send(None)
                proxy.cut()
                eventually(lambda goal=goal: proxy.connections >= goal and are_there(count))

        eventually(lambda: are_there(_REAL))
        rows = twice(f"{_REAL} real clients at {_FPS} Hz", lambda: time.sleep(seconds))
        rows += twice(f"{reconnects:,} reconnects of {_REAL} real clients", lambda: reconnect(_REAL))
        watched = [[_REAL, *_dashboard(processes, 2 * seconds)]]
        spawn(_stand_ins, f"{link}:{processes.port}", clients - _REAL, site.played[1], cuts)
        eventually(lambda: are_there(clients) and site.policy()["version"] >= 15)
        rows += [
            *twice(f"{clients} clients at {_FPS} Hz", lambda: time.sleep(seconds)),
            *twice("And a flood", lambda: site.flood(_FLOOD_STEPS_PER_S, seconds)),
            *twice(f"{reconnects:,} reconnects of all {clients}", lambda: reconnect(clients)),
        ]
        watched.append([clients, *_dashboard(processes, 2 * seconds)])
        results.table(
            "dashboard", ("Clients", "Points in each curve", "To load, kB", "Then, bytes a second"), watched
        )
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--reconnects", type=int, default=2500, help="in each phase of reconnects")
    parser.add_argument("--seconds", type=float, default=30, help="of each other phase")
    headings = (
        "In turn",
        "Seconds",
        "Steps/s: played; received; trained",
        "`/healthz`, ms: median; p99; longest",
        "The event loop's share of a core",
    )
    rows = run(**vars(parser.parse_args()))
    results.table("load", (*headings, "Server: MB; threads; sockets", "The real clients' process"), rows)


if __name__ == "__main__":
    main()
