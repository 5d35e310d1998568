"""The subcommands of `rl-client`."""

import argparse
import asyncio
import contextlib
import logging
import signal
import sys
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from functools import partial

from rl_client.cli.arguments import make_parser
from rl_client.cli.bridge import run_bridge
from rl_client.cli.doctor import Doctor
from rl_client.cli.players import OfflinePlayers, OnlinePlayers
from rl_client.cli.progress_line import ProgressLine
from rl_client.client import find_token
from rl_client.envs import adapter, console
from rl_client.envs.loading import EnvSpec
from rl_client.envs.many.loading import has_many_agents, make_game
from rl_client.envs.many.play import ManyAgents
from rl_client.envs.many.policy_names import PolicyNames
from rl_client.envs.many.teams import Teams
from rl_client.envs.play import SingleEnv
from rl_client.envs.players import Players, Returns
from rl_client.envs.pool.env_pool import EnvPool
from rl_client.envs.pool.targets import check_count, read_targets
from rl_shared.errors import Error, InputError
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.real_time import RealTime

_Envs = SingleEnv | EnvPool | ManyAgents


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    console.escape_unprintable_output()
    options = make_parser().parse_args(argv)
    progress = ProgressLine()
    logging.basicConfig(format="%(message)s", handlers=[progress])
    signal.signal(console.STOP_SIGNAL, signal.default_int_handler)
    try:
        if options.command == "doctor":
            return _doctor(options)
        with contextlib.suppress(KeyboardInterrupt):
            if options.command == "bridge":
                run_bridge(options, progress)
            else:
                with contextlib.closing(_make_envs(options)) as envs:
                    _play(envs, options, progress)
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


def _make_envs(options: argparse.Namespace) -> _Envs:
    RealTime.of(options.frame_stack, options.previous_actions)  # Raises before any game is started.
    if options.team and not options.self_play:
        raise InputError("--team needs --self-play")
    spec = EnvSpec(
        options.env,
        downscale=options.downscale,
        bits=options.bits,
        invalid=options.invalid,
        runs_on=bool(options.fps and options.server),
        keywords=tuple(options.env_arg),
        render=options.render,
        video=options.video,
        fps=options.fps,
    )
    if options.targets is not None or options.copies is not None:
        return _make_pool(spec, options)
    raw = spec.make_raw()
    if not adapter.is_petting_zoo(raw) and (problem := _needs_agents(options)):
        adapter.close(raw)
        raise InputError(problem)
    if options.num_envs is None and not has_many_agents(raw):
        return SingleEnv(spec, options.seed, raw)
    game = make_game(spec, raw, options.num_envs)
    try:
        chosen, is_online = dict(options.policy_of), options.file is None
        names = PolicyNames(game, _default_policy(options), chosen, makes_up_names=is_online)
        teams = Teams(game.possible_agents, names, options.team) if options.self_play else None
        return ManyAgents(game, names, spec, options.seed, teams)
    except BaseException:
        game.close()
        raise


def _needs_agents(options: argparse.Namespace) -> str | None:
    """Returns the error for a game with a single agent, if a flag needs several."""
    if options.policy_of:
        return "--policy-of needs a PettingZoo game. For any other, name the policy with --policy"
    if options.self_play:
        return "--self-play needs a PettingZoo game in this process. For several at once, pass --num-envs"
    return None


def _make_pool(spec: EnvSpec, options: argparse.Namespace) -> EnvPool:
    if problem := _needs_agents(options):
        raise InputError(problem)
    if options.targets is not None:
        specs = {f"target {t}": spec._replace(arguments=(t,)) for t in read_targets(options.targets)}
    else:
        specs = {f"copy {number + 1}": spec for number in range(check_count(options.copies))}
    specs = {name: each.unwatched() if index else each for index, (name, each) in enumerate(specs.items())}
    return EnvPool(specs, options.seed, start_timeout_s=options.timeout, hang_timeout_s=options.hang_timeout)


def _default_policy(options: argparse.Namespace) -> str:
    """Without a server, a policy's name is its file."""
    return str(options.policy if options.file is None else options.file)


def _play(envs: _Envs, options: argparse.Namespace, progress: ProgressLine) -> None:
    players = OnlinePlayers(options, progress) if options.file is None else OfflinePlayers(options)
    latest: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=100))
    ended = 0
    with contextlib.closing(players), contextlib.closing(_steps(envs, players, options)) as steps:
        for returns in steps:
            if returns is not None:
                ended += 1
                for policy, total in returns.items():
                    latest[policy].append(total)
            finished = players.has_finished
            is_last = finished or ended == options.episodes
            if (is_last or progress.is_due) and (line := players.describe(latest)):
                progress.show(line, last=is_last)
            if finished:
                print("The server has finished training.")
            if is_last:
                return


def _steps(
    envs: _Envs, players: Players, options: argparse.Namespace
) -> Generator[Returns | None, None, None]:
    if isinstance(envs, ManyAgents):
        yield from envs.play(players, options.episodes)
        return
    name = _default_policy(options)
    (player,) = players.join({name: Spaces(envs.observation_space, envs.action_space)})
    totals = envs.play(
        lambda: player.episode(explore=players.next_explores()), players.make_ready, options.episodes
    )
    with contextlib.closing(totals):
        for total in totals:
            yield None if total is None else {name: total}
