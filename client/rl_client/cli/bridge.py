"""The `rl-client bridge` command."""

import argparse
import contextlib
import sys
from functools import partial
from io import BufferedIOBase
from typing import cast

from rl_client.acting.policy import import_onnxruntime
from rl_client.bridge import godot, json_lines
from rl_client.bridge.listener import HOST, Listener
from rl_client.bridge.policies import Options, Policies
from rl_client.cli.players import OfflinePlayers, OnlinePlayers
from rl_client.cli.progress_line import ProgressLine
from rl_client.client import find_token, parse_cap
from rl_client.exported import ExportedPolicy
from rl_shared.errors import InputError
from rl_shared.protocol.link import Link
from rl_shared.spaces.real_time import RealTime

_ACCEPT_S = 0.25


def run_bridge(options: argparse.Namespace, progress: ProgressLine) -> None:
    """Runs until Ctrl+C, or with `--stdio` until the game closes its end."""
    _check_flags(options)
    # A game that starts the bridge may never read its messages, and a full pipe would stop it.
    progress.is_muted = options.stdio
    players = OnlinePlayers(options, progress) if options.file is None else OfflinePlayers(options)
    own = Options(
        unnamed=options.policy,
        file=options.file,
        renamed=dict(options.policy_of),
        invalid=options.invalid,
        downscale=options.downscale,
        bits=options.bits,
        waits_for_learner=options.wait_for_learner,
    )
    policies = Policies(players, own)
    with contextlib.closing(players):
        if options.stdio:
            streams = (cast(BufferedIOBase, each.buffer) for each in (sys.stdin, sys.stdout))
            with contextlib.suppress(OSError):  # The game has died.
                json_lines.serve(policies, *streams)
        else:
            _listen(options, policies, players, progress)


def _check_flags(options: argparse.Namespace) -> None:
    """Raises now for what would otherwise fail only once a game has connected."""
    if options.stdio and options.protocol == "godot":
        raise InputError("Godot RL Agents connects to a port, so --protocol godot cannot go with --stdio")
    RealTime.of(options.frame_stack, options.previous_actions)
    import_onnxruntime()
    if options.file is None:
        find_token(Link.parse(options.server), options.token)
        parse_cap("--max-upload", options.max_upload)
        parse_cap("--max-download", options.max_download)
    else:
        for file in {options.file, *dict(options.policy_of).values()}:
            ExportedPolicy(file)


def _listen(
    options: argparse.Namespace,
    policies: Policies,
    players: OnlinePlayers | OfflinePlayers,
    progress: ProgressLine,
) -> None:
    protocol = godot if options.protocol == "godot" else json_lines
    port = protocol.DEFAULT_PORT if options.port is None else options.port
    with contextlib.closing(Listener(port, partial(protocol.serve, policies))) as listener:
        print(f"Waiting for games at {HOST}:{listener.port}", flush=True)
        try:
            while True:
                listener.accept(_ACCEPT_S)
                if progress.is_due and (line := players.describe(policies.latest_returns())):
                    progress.show(f"{line}  games {listener.games}")
        finally:
            policies.is_closing = True
