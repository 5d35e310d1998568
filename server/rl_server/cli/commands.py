"""The commands and flags of `rl-server`."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from rl_server import config, logs
from rl_server.app import ADMIN_TOKEN_FILE, build_server
from rl_server.cli import doctor, policies, signals, terminal
from rl_server.cli.demo import show_demo
from rl_server.cli.options import ConfigFile, DataDir, Token, data_folder, flag
from rl_server.config.settings import Settings
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import DEFAULT_PLAYER, Players
from rl_shared.errors import Error
from rl_shared.protocol.link import Link

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
players = typer.Typer(
    no_args_is_help=True, help="Add, list, limit and revoke players' tokens, with the server running or not."
)
app.add_typer(players, name="players")
app.add_typer(policies.app, name="policies")

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as train.lr=0.001.")
]
Host = Annotated[str | None, flag("host", "HOST")]
Port = Annotated[str | None, flag("port", "PORT")]
Device = Annotated[str | None, flag("device", "NAME")]
Learners = Annotated[str | None, flag("learners", "N")]
RayAddress = Annotated[str | None, flag("ray_address", "HOST:PORT")]
PlayerName = Annotated[str, typer.Argument(help="Any name, such as laptop.")]
OnlyPolicies = Annotated[
    list[str] | None,
    typer.Option("--policy", metavar="NAME", help="Allow only this policy. It may be repeated."),
]
Algo = Annotated[str | None, flag("algo", "NAME")]
Seed = Annotated[str | None, flag("seed", "N")]


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train game agents for remote clients, with RLlib's PPO or APPO."""
    if show:
        print(f"rl-server {version('rl-client')}")
        raise typer.Exit


@app.command("doctor", help="Check what `serve` would need with these flags, and say how to fix it.")
@app.command(
    "serve", help="Start the server and print its join link. It takes the spaces from the first client."
)
def serve_or_examine(
    context: typer.Context,
    file: ConfigFile = None,
    assignments: Assignments = None,
    data_dir: DataDir = None,
    host: Host = None,
    port: Port = None,
    address: Annotated[str | None, flag("address", "ADDRESS")] = None,
    token: Token = None,
    algo: Algo = None,
    device: Device = None,
    learners: Learners = None,
    ray_address: RayAddress = None,
    max_upload: Annotated[str | None, flag("max_upload", "RATE")] = None,
    max_upload_per_client: Annotated[str | None, flag("max_upload_per_client", "RATE")] = None,
    seed: Seed = None,
) -> None:
    """Both commands are this one function, so that they always take the same flags."""
    flags = {"data_dir": data_dir, "host": host, "port": port, "token": token, "algo": algo, "seed": seed}
    flags |= {"address": address, "device": device, "learners": learners, "ray_address": ray_address}
    flags |= {"max_upload": max_upload, "max_upload_per_client": max_upload_per_client}
    settings = config.load(file, os.environ, assignments or (), flags)
    (_examine if context.info_name == "doctor" else _serve)(settings)


def _examine(settings: Settings) -> None:
    failed = False
    for finding in doctor.examine(settings):
        print(finding, flush=True)
        failed |= finding.failed
    raise typer.Exit(failed)


def _serve(settings: Settings) -> None:
    logs.configure()
    logging.getLogger(__name__).info("Starting rl-server %s", version("rl-client"))
    with build_server(settings, after_model_built=_freeze_heap) as (server, place):
        print(*_greeting(settings, place), sep="\n", flush=True)
        if sys.stderr.isatty():
            server.background["the live table"] = partial(terminal.show_live, server.state.status)
        try:
            with signals.exit_after(server.stop):
                server.run_until_stopped()
        finally:
            if server.state.manager.is_training_thread_busy:
                os._exit(1)


@app.command()
def link(
    player: Annotated[str, typer.Option(metavar="NAME", help="Whose link.")] = DEFAULT_PLAYER,
    address: Annotated[
        str | None,
        typer.Option("--address", metavar="ADDRESS", help="Another way in, such as the LAN's."),
    ] = None,
    file: ConfigFile = None,
    data_dir: DataDir = None,
) -> None:
    """Print a join link of the server that last ran with this data folder."""
    folder = data_folder(file, data_dir)
    print(replace(folder.address(address), token=Players(folder).token(player)).with_secret())


@app.command()
def health(
    file: ConfigFile = None,
    assignments: Assignments = None,
    host: Annotated[
        str | None, typer.Option("--host", metavar="HOST", help="As it was given to serve.")
    ] = None,
    port: Annotated[
        str | None, typer.Option("--port", metavar="PORT", help="As it was given to serve.")
    ] = None,
) -> None:
    """Exit with 0 if the server on this machine is healthy, and with 1 if not."""
    doctor.require_health(config.load(file, os.environ, assignments or (), {"host": host, "port": port}))
    print("healthy")


@players.command()
def add(
    name: PlayerName, only: OnlyPolicies = None, file: ConfigFile = None, data_dir: DataDir = None
) -> None:
    """Make a token for one more player, and print its join link."""
    folder = data_folder(file, data_dir)
    print(replace(folder.address(), token=Players(folder).add(name, only or ())).with_secret())


@players.command()
def limit(
    name: PlayerName, only: OnlyPolicies = None, file: ConfigFile = None, data_dir: DataDir = None
) -> None:
    """Set which policies a player may play. Without --policy, it may play any."""
    (folder := data_folder(file, data_dir)).address()
    Players(folder).limit(name, only or ())
    print(f"{name!r} may play {', '.join(map(repr, only)) if only else 'any policy'}")


@players.command()
def revoke(name: PlayerName, file: ConfigFile = None, data_dir: DataDir = None) -> None:
    """End a player's token. Its games are disconnected within seconds."""
    (folder := data_folder(file, data_dir)).address()
    Players(folder).revoke(name)
    print(f"Revoked {name!r}")


@players.command("list")
def list_players(file: ConfigFile = None, data_dir: DataDir = None) -> None:
    """Print the players' names, and any policies that they are limited to."""
    (folder := data_folder(file, data_dir)).address()
    tokens, limits = Players(folder).access()
    for name in tokens:
        print(f"{name} (only {', '.join(map(repr, limits[name]))})" if limits.get(name) else name)


@app.command()
def export(
    output: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write.")] = Path("policy.onnx"),
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Needed if there are several.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The best version, not the newest.")] = False,
    file: ConfigFile = None,
    data_dir: DataDir = None,
) -> None:
    """Write a policy as one ONNX file that a game can run without a server."""
    from rl_server.storage import policy_file

    manifest = policy_file.export(data_folder(file, data_dir), policy, output, best=best)
    score = "" if manifest.evaluation_return is None else f", which scored {manifest.evaluation_return:.6g}"
    score += "" if manifest.rating is None else f", which was rated {manifest.rating:.1f}"
    print(f"Wrote {output}: version {manifest.version} of policy {manifest.policy!r}{score}")


@app.command()
def demo(algo: Algo = None, seed: Seed = None) -> None:
    """Train CartPole with a server and two client processes, over a 64 kbit/s uplink."""
    show_demo(config.load(flags={"algo": algo, "seed": seed}))


def _greeting(settings: Settings, place: Link) -> Iterator[str]:
    if token := Players(DataFolder(settings.data_dir)).tokens().get(DEFAULT_PLAYER):
        join = replace(place, token=token).with_secret()
        yield f"Join link: {join}"
        # The trial gets its own policy, because a policy keeps its first spaces and "default" is the user's.
        yield f"Try it:    rl-client play CartPole-v1 --policy cartpole --server {join}"
    else:
        yield "Join link: `rl-server players add NAME` makes one, and `link --player NAME` prints it again"
    if note := doctor.foreign_address_note(settings):
        yield f"Note:      {note}"
    kept = f"the token in {settings.data_dir / ADMIN_TOKEN_FILE}"
    yield f"Dashboard: http{place.url[2:].rstrip('/')}/ with {'your token' if settings.token else kept}"


def _freeze_heap() -> None:
    """Hides existing objects from the garbage collector, whose walk through torch would stall the loop."""
    gc.collect()
    gc.freeze()


def main() -> None:
    try:
        app(["--version"] if "--version" in sys.argv else None)  # It works after any command.
    except Error as error:
        sys.exit(f"rl-server: {error}")
