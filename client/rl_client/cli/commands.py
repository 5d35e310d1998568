"""The arguments and subcommands of `rl-client`."""

import argparse
import asyncio
import contextlib
import itertools
import logging
import math
import signal
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version

from rl_client.cli.doctor import Doctor
from rl_client.cli.progress_line import ProgressLine
from rl_client.client import Client, Status, find_token
from rl_client.envs import console
from rl_client.envs.loading import EnvSpec
from rl_client.envs.play import SingleEnv, paced
from rl_client.envs.pool.env_pool import EnvPool
from rl_client.envs.pool.targets import check_count, read_targets
from rl_client.episode import Episode
from rl_client.errors import UnreachableError
from rl_client.exported import ExportedPolicy
from rl_shared.errors import Error, InputError
from rl_shared.protocol.link import Link
from rl_shared.rollouts.observation_codec import EXACT
from rl_shared.spaces.real_time import RealTime

_WAIT_SLICE_S = 0.5


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    console.escape_unprintable_output()
    options = _parser().parse_args(argv)
    progress = ProgressLine()
    logging.basicConfig(format="%(message)s", handlers=[progress])
    signal.signal(console.STOP_SIGNAL, signal.default_int_handler)
    try:
        if options.command == "doctor":
            return _doctor(options)
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(_make_envs(options)) as envs:
            (_play_online if options.file is None else _play_offline)(envs, options, progress)
    except Error as error:
        progress.end_line()
        print(f"rl-client: {error}", file=sys.stderr)
        return 1
    progress.end_line()
    return 0


def _doctor(options: argparse.Namespace) -> int:
    link = Link.parse(options.link)
    doctor = Doctor(link, find_token(link, options.token), partial(print, flush=True))
    with contextlib.suppress(KeyboardInterrupt):
        return 0 if asyncio.run(doctor.examine()) else 1
    return 1


def _make_envs(options: argparse.Namespace) -> SingleEnv | EnvPool:
    RealTime.of(options.frame_stack, options.previous_actions)  # Raises before any game is started.
    runs_on = bool(options.fps and options.server)
    spec = EnvSpec(options.env, (), options.downscale, options.bits, options.invalid, runs_on)
    if options.targets is not None:
        specs = {f"target {t}": spec._replace(arguments=(t,)) for t in read_targets(options.targets)}
    elif options.copies is not None:
        specs = {f"copy {number + 1}": spec for number in range(check_count(options.copies))}
    else:
        return SingleEnv(spec, options.seed)
    return EnvPool(specs, options.seed, start_timeout_s=options.timeout, hang_timeout_s=options.hang_timeout)


def _join(envs: SingleEnv | EnvPool, options: argparse.Namespace, progress: ProgressLine) -> Client:
    """Connects a client. After a timeout it tries again, as long as the first download is making progress."""
    progress_seen: set[int] = set()

    def show(received: int, total: int) -> None:
        progress_seen.add(received)
        progress.show(f"Downloading the policy: {received / total:.0%} of {total / 1000:,.0f} kB")

    names = "token", "policy", "name", "max_upload", "max_download", "cache_dir", "seed", "timeout"
    more = "invalid", "frame_stack", "previous_actions", "fps", "frames"
    given = {name: getattr(options, name) for name in (*names, *more)}
    given |= {"observation_space": envs.observation_space, "action_space": envs.action_space}
    if progress.is_terminal:
        progress.show("Joining. A new policy takes some seconds to build.")
    while True:
        progress_seen.clear()
        try:
            return Client(options.server, on_progress=show, **given)
        except UnreachableError:
            if len(progress_seen) < 2:
                raise


def _play_online(envs: SingleEnv | EnvPool, options: argparse.Namespace, progress: ProgressLine) -> None:
    with _join(envs, options, progress) as client:

        def make_ready() -> Callable[[], bool]:
            paced_by_learner = not (options.fps or options.evaluate)
            return partial(client.wait_for_learner, _WAIT_SLICE_S) if paced_by_learner else paced(options.fps)

        numbers, every = itertools.count(1), 1 if options.evaluate else options.evaluate_every

        def start() -> Episode:
            return client.episode(explore=not every or next(numbers) % every > 0)

        with contextlib.closing(envs.play(start, make_ready, options.episodes)) as steps:
            for last, returns in _track_returns(steps, options.episodes):
                status = client.status()
                finished = status.finished and not options.evaluate
                if progress.is_due or last or finished:
                    progress.show(_status_line(status, returns), last=last or finished)
                if finished:
                    print("The server has finished training.")
                    return


def _play_offline(envs: SingleEnv | EnvPool, options: argparse.Namespace, progress: ProgressLine) -> None:
    policy = ExportedPolicy(options.file, seed=options.seed, invalid=options.invalid)
    spaces, game = policy._context.spaces, (envs.observation_space, envs.action_space)
    # The game may have the critic's fields, as in training, or lack them.
    if policy._trained.game.difference(*game) and (found := spaces.game.difference(*game)):
        raise InputError("{} is {!s} in this game, but {!s} in {}".format(*found, options.file))
    stored = spaces.real_time or RealTime()
    if not (asked := RealTime(options.frame_stack, options.previous_actions)).is_met_by(stored):
        raise InputError(f"{options.file} was trained with {stored}, not with {asked}")
    # Stacked frames show the same speeds only at the pace that they were trained at.
    fps = options.fps or (stored.fps if stored.stacks else None)
    with contextlib.closing(envs.play(policy.episode, partial(paced, fps), options.episodes)) as steps:
        for last, returns in _track_returns(steps, options.episodes):
            if returns and (progress.is_due or last):
                progress.show(
                    f"return {statistics.fmean(returns):.1f} over {len(returns)} episodes", last=last
                )


def _track_returns(
    steps: Iterator[float | None], episodes: int | None
) -> Iterator[tuple[bool, Sequence[float]]]:
    """Yields after each step whether `episodes` episodes have ended, and the last 100 returns."""
    returns: deque[float] = deque(maxlen=100)
    ended = 0
    for total in steps:
        if total is not None:
            returns.append(total)
            ended += 1
        yield ended == episodes, returns
        if ended == episodes:
            return


def _status_line(status: Status, returns: Sequence[float]) -> str:
    return "  ".join(
        (
            "connected" if status.connected else "offline",
            f"version {status.version}{' (preview)' if status.preview else ''}",
            f"return {statistics.fmean(returns):.1f}" if returns else "return -",
            f"steps sent {status.steps_sent:,} skipped {status.steps_dropped:,}",
            *([f"repaired {status.values_repaired:,}"] if status.values_repaired else []),
            *([f"frame quality {status.frame_quality}"] if status.frame_quality < EXACT else []),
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

    def above_one(text: str) -> int:
        if int(text) < 2:
            raise argparse.ArgumentTypeError("must be 2 or more; --evaluate evaluates in every episode")
        return int(text)

    parser = argparse.ArgumentParser(prog="rl-client", description="Play games for a remote learner.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("doctor", help="check a join link, measure it, and suggest caps")
    command.add_argument("link", metavar="LINK", help="the link that the server printed")
    command.add_argument("--token", help="needed if the link has none (default: RL_TOKEN)")
    command = commands.add_parser("play", help="drive a Gymnasium or gym environment until Ctrl+C")
    add, source = command.add_argument, command.add_mutually_exclusive_group(required=True).add_argument
    add("env", metavar="ENV_ID", help="an id such as CartPole-v1, module:id, or module:factory")
    source("--server", metavar="LINK", help="the link that the server printed")
    source("--file", metavar="FILE", help="play without a server, from what rl-server export wrote")
    scoring = command.add_mutually_exclusive_group().add_argument
    scoring("--evaluate", action="store_true", help="take the likeliest actions, and report only returns")
    scoring("--evaluate-every", metavar="N", type=above_one, help="do that in every Nth episode, from 2 up")
    add("--token", help="needed if the link has none (default: RL_TOKEN)")
    add("--max-upload", metavar="RATE", help="cap on what this client sends, such as 256kbit")
    add("--max-download", metavar="RATE", help="cap on what the server sends to this client")
    add(
        "--frames",
        choices=("auto", "exact"),
        default="auto",
        help="auto lets pictures lose detail if the link cannot carry them, where exact makes steps late",
    )
    add("--downscale", metavar="N", type=natural, default=1, help="divide the sides of images by this")
    add("--bits", metavar="N", type=natural, default=8, help="keep this many bits of each pixel, 1 to 8")
    add("--fps", metavar="N", type=positive, help="play in real time (default: as fast as the learner takes)")
    add("--frame-stack", metavar="N", type=natural, default=1, help="show the model the last N observations")
    add("--previous-actions", metavar="N", type=natural, default=0, help="show the model the last N actions")
    add(
        "--invalid",
        choices=("raise", "repair"),
        default="raise",
        help="repair clamps choices that are out of range and replaces NaNs, where raise stops",
    )
    add("--episodes", metavar="N", type=natural, help="stop after this many")
    add("--policy", default="default", help="which of the server's policies to train")
    add("--name", help="how the server lists this client (default: host and process id)")
    add("--seed", metavar="N", type=natural, help="seeds the environment and the sampling of actions")
    add("--cache-dir", metavar="DIR", help="where to keep the last policy (default: the user's cache)")
    add(
        "--timeout",
        metavar="S",
        type=positive,
        default=120.0,
        help="wait for a first worker or policy, or its next bytes",
    )
    many = command.add_argument_group("one process for each game")
    add = many.add_mutually_exclusive_group().add_argument
    add(
        "--targets",
        metavar="VALUE",
        nargs="+",
        action="extend",
        help="call the factory with each, such as PIDs",
    )
    add("--copies", metavar="N", type=natural, help="make this many games alike")
    add = many.add_argument
    add("--hang-timeout", metavar="S", type=positive, default=300.0, help="restart a game after this silence")
    for each in (parser, *commands.choices.values()):
        each.add_argument("--version", action="version", version=f"rl-client {version('rl-client')}")
    return parser
