"""The commands of `rl-server`, and the only place that wires its parts together."""

import contextlib
import logging
import os
import signal
import socket
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from rl_server import config, plugins
from rl_server.demo.show import show_demo
from rl_server.settings import Settings
from rl_server.storage.data_folder import DataFolder
from rl_shared.errors import Error, InputError
from rl_shared.link import Link

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _flag(key: str, metavar: str) -> Any:
    """Flags stay text until `config` has them, so that their mistakes are reported with all the others."""
    field = config.declared()[key]
    shown = False if field.default is None else str(field.default)
    return typer.Option(
        "--" + key.replace("_", "-"), metavar=metavar, help=field.description, show_default=shown
    )


ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as train.lr=0.001.")
]
DataDir = Annotated[str | None, _flag("data_dir", "DIR")]
Algo = Annotated[str | None, _flag("algo", "NAME")]
Seed = Annotated[str | None, _flag("seed", "N")]


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train game agents for remote clients, with RLlib's PPO or APPO."""
    if show:
        print(f"rl-server {version('rl-client')}")
        raise typer.Exit


@app.command()
def serve(
    file: ConfigFile = None,
    assignments: Assignments = None,
    data_dir: DataDir = None,
    host: Annotated[str | None, _flag("host", "HOST")] = None,
    port: Annotated[str | None, _flag("port", "PORT")] = None,
    token: Annotated[str | None, _flag("token", "TOKEN")] = None,
    algo: Algo = None,
    device: Annotated[str | None, _flag("device", "NAME")] = None,
    learners: Annotated[str | None, _flag("learners", "N")] = None,
    max_upload: Annotated[str | None, _flag("max_upload", "RATE")] = None,
    max_upload_per_client: Annotated[str | None, _flag("max_upload_per_client", "RATE")] = None,
    seed: Seed = None,
) -> None:
    """Start the server and print its join link. It takes the spaces from the first client."""
    flags = {"data_dir": data_dir, "host": host, "port": port, "token": token, "algo": algo, "seed": seed}
    flags |= {"device": device, "learners": learners}
    flags |= {"max_upload": max_upload, "max_upload_per_client": max_upload_per_client}
    settings = config.load(file, os.environ, assignments or (), flags)
    folder = DataFolder(settings.data_dir)
    # The port and the folder come first, so that a mistake shows before the seconds that torch takes to load.
    with folder.claimed(), _listen(settings) as listener:
        secret = settings.token or folder.token()
        _log_plainly()
        server = build_server(settings, secret)
        bound_host, bound_port = listener.getsockname()[:2]
        name = socket.gethostname() if bound_host in ("0.0.0.0", "::") else settings.host
        join = Link.to(name, bound_port, secret).with_secret()
        folder.write("link", join)
        # Under a name of its own, since a policy keeps its first spaces and "default" is for the user's game.
        trial = f"rl-client play CartPole-v1 --policy cartpole --server {join}"
        print(f"Join link: {join}\nTry it:    {trial}", flush=True)
        server.run([listener])


@app.command()
def link(file: ConfigFile = None, data_dir: DataDir = None) -> None:
    """Print the join link of the server that last ran with this data folder."""
    print(DataFolder(config.load(file, os.environ, flags={"data_dir": data_dir}).data_dir).link())


@app.command()
def export(
    output: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write.")] = Path("policy.onnx"),
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Needed if there are several.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The best evaluated version, not the newest.")] = False,
    file: ConfigFile = None,
    data_dir: DataDir = None,
) -> None:
    """Write a policy as one ONNX file that a game can run without a server."""
    from rl_server.storage import policy_file

    folder = DataFolder(config.load(file, os.environ, flags={"data_dir": data_dir}).data_dir)
    manifest = policy_file.export(folder, policy, output, best=best)
    score = "" if manifest.evaluation_return is None else f", which scored {manifest.evaluation_return:.6g}"
    print(f"Wrote {output}: version {manifest.version} of policy {manifest.policy!r}{score}")


@app.command()
def demo(algo: Algo = None, seed: Seed = None) -> None:
    """Train CartPole with a server and two client processes, over a 64 kbit/s uplink."""
    show_demo(config.load(flags={"algo": algo, "seed": seed}))


def build_server(settings: Settings, token: str) -> Any:
    from rl_server.gateway import app as gateway
    from rl_server.gateway.auth import Auth
    from rl_server.gateway.pacing import Uplink
    from rl_server.hub import Hub
    from rl_server.learning.devices import choose_device, limit_threads

    device = choose_device(settings.device)
    limit_threads(settings.threads)
    from rl_server.trainer import Trainer

    factory = plugins.load("model.custom", settings.model.custom)
    hub = Hub(
        partial(Trainer, settings, device, factory), settings, plugins.load("on_update", settings.on_update)
    )
    uplink = Uplink(settings.max_upload, settings.max_upload_per_client)
    return gateway.build_server(gateway.build_app(hub, Auth(token), uplink))


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        where = f"{settings.host} port {settings.port}"
        raise InputError(
            f"cannot listen on {where}: {error.strerror}. Try another --host or --port"
        ) from error
    # Connections inherit this. Without it, a delta waits until the grant before it is acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_plainly() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("rl_server").setLevel(logging.INFO)
    # These warn about their own deprecated internals and about optional packages that are not used here.
    for name in ("ray._common.deprecation", "torch.onnx._internal.exporter._registration"):
        logging.getLogger(name).setLevel(logging.ERROR)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            app()
    except Error as error:
        sys.exit(f"rl-server: {error}")
