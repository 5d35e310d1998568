"""The `rl-client` command."""

import argparse
import contextlib
import logging
import math
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from importlib.metadata import version

from rl_client.client import Client, Status
from rl_client.play import make_env, play
from rl_shared.errors import Error

_REPORT_EVERY_S = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _play(options)
    except Error as error:
        print(f"rl-client: {error}", file=sys.stderr)
        return 1
    return 0


def _play(options: argparse.Namespace) -> None:
    with (
        contextlib.closing(make_env(options.env)) as env,
        Client(
            options.server,
            token=options.token,
            observation_space=env.observation_space,
            action_space=env.action_space,
            policy=options.policy,
            name=options.name,
            max_upload=options.max_upload,
            max_download=options.max_download,
            cache_dir=options.cache_dir,
            seed=options.seed,
            timeout=options.timeout,
        ) as client,
    ):
        returns: deque[float] = deque(maxlen=100)
        episodes, next_report = 0, 0.0
        for finished in play(env, client, options.fps, options.seed):
            if finished is not None:
                returns.append(finished)
                episodes += 1
            if episodes == options.episodes or time.monotonic() >= next_report:
                next_report = time.monotonic() + _REPORT_EVERY_S
                print(_line(client.status(), returns), flush=True)
            if episodes == options.episodes:
                return


def _line(status: Status, returns: Sequence[float]) -> str:
    return "  ".join(
        (
            "connected" if status.connected else f"offline ({status.error})",
            f"version {status.version}",
            f"return {statistics.fmean(returns):.1f}" if returns else "return -",
            f"steps sent {status.steps_sent:,} skipped {status.steps_dropped:,}",
            f"up {status.bytes_sent / 1000:,.1f} kB down {status.bytes_received / 1000:,.1f} kB",
        )
    )


def _parser() -> argparse.ArgumentParser:
    def positive(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise ValueError
        return float(text)

    def natural(text: str) -> int:
        if int(text) < 0:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(prog="rl-client", description="Play games for a remote learner.")
    parser.add_argument("--version", action="version", version=f"rl-client {version('rl-client')}")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("play", help="drive a Gymnasium environment until Ctrl+C").add_argument
    add("env", metavar="ENV_ID", help="a Gymnasium id such as CartPole-v1, or module:factory")
    add("--server", metavar="LINK", required=True, help="the link that the server printed")
    add("--token", help="needed if the link has none (default: RL_TOKEN)")
    add("--max-upload", metavar="RATE", help="cap on what this client sends, such as 256kbit")
    add("--max-download", metavar="RATE", help="cap on what the server sends to this client")
    add("--fps", metavar="N", type=positive, help="play in real time (default: as fast as the learner takes)")
    add("--episodes", metavar="N", type=natural, help="stop after this many")
    add("--policy", default="default", help="which of the server's policies to train")
    add("--name", help="how the server lists this client (default: host and process id)")
    add("--seed", metavar="N", type=natural, help="seeds the environment and the sampling of actions")
    add("--cache-dir", metavar="DIR", help="where to keep the last policy (default: the user's cache)")
    add("--timeout", metavar="S", type=positive, default=120.0, help="how long to wait for the first policy")
    return parser
