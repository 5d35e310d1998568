"""The commands of `rl-server policies`, which manage the policies of a running server."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rl_server import config
from rl_server.cli.admin_api import AdminApi
from rl_server.cli.options import ConfigFile, DataDir, Token
from rl_shared.errors import InputError

app = typer.Typer(
    no_args_is_help=True, help="List, reset, delete, roll back and fork a running server's policies."
)

Name = Annotated[str, typer.Argument(help="The policy's name.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for a confirmation.")]
Demonstrations = Annotated[bool, typer.Option("--delete-demonstrations", help="They are otherwise kept.")]


@app.command("list")
def list_policies(file: ConfigFile = None, data_dir: DataDir = None, token: Token = None) -> None:
    """Print each policy, and the versions that are kept of it."""
    policies = _api(file, data_dir, token).call("GET", "/api/policies")
    print("\n".join(map(_describe, policies)) or "No game has joined yet.")


@app.command()
def reset(
    name: Name,
    yes: Yes = False,
    demonstrations: Demonstrations = False,
    file: ConfigFile = None,
    data_dir: DataDir = None,
    token: Token = None,
) -> None:
    """Start a policy again from nothing. Its games go on with the new weights."""
    api = _api(file, data_dir, token)
    _confirm(f"Delete all that {name!r} has learned, {_also_deleted(demonstrations)}?", yes)
    query = {"policy": name, "confirm": name, "delete_demonstrations": demonstrations}
    print(api.call("POST", "/api/policies/reset", **query)["detail"])


@app.command()
def delete(
    name: Name,
    yes: Yes = False,
    demonstrations: Demonstrations = False,
    file: ConfigFile = None,
    data_dir: DataDir = None,
    token: Token = None,
) -> None:
    """Delete a policy. Its games are disconnected, and play on with the weights that they have."""
    api = _api(file, data_dir, token)
    _confirm(f"Delete policy {name!r}, {_also_deleted(demonstrations)}?", yes)
    query = {"policy": name, "confirm": name, "delete_demonstrations": demonstrations}
    print(api.call("DELETE", "/api/policies", **query)["detail"])


@app.command()
def rollback(
    name: Name,
    to: Annotated[str, typer.Option("--to", metavar="VERSION", help="One that `list` prints, or best.")],
    yes: Yes = False,
    file: ConfigFile = None,
    data_dir: DataDir = None,
    token: Token = None,
) -> None:
    """Take the learner and the games back to an earlier version's weights."""
    api = _api(file, data_dir, token)
    _confirm(f"Replace the weights of {name!r} by those of version {to}?", yes)
    print(api.call("POST", "/api/policies/rollback", policy=name, to=to, confirm=name)["detail"])


@app.command()
def fork(
    old: Annotated[str, typer.Argument(help="The policy to start from.")],
    new: Annotated[str, typer.Argument(help="The new policy. Its first client gives its spaces.")],
    version: Annotated[
        str | None, typer.Option("--from", metavar="VERSION", help="An earlier version, or best.")
    ] = None,
    file: ConfigFile = None,
    data_dir: DataDir = None,
    token: Token = None,
) -> None:
    """Make a policy that starts from what another has learned, even if the game's spaces have changed."""
    api = _api(file, data_dir, token)
    print(api.call("POST", "/api/policies/fork", policy=old, name=new, version=version)["detail"])


@app.command()
def lesson(
    name: Name,
    number: Annotated[int, typer.Argument(help="The lesson, counted from 1.")],
    file: ConfigFile = None,
    data_dir: DataDir = None,
    token: Token = None,
) -> None:
    """Move a policy's games to another lesson of its curriculum."""
    answer = _api(file, data_dir, token).call("PATCH", "/api/lesson", {"number": number}, policy=name)
    print(f"Policy {name!r} is in lesson {answer['number']} of {answer['lessons']}.")


def _api(file: Path | None, data_dir: str | None, token: str | None) -> AdminApi:
    return AdminApi(config.load(file, os.environ, flags={"data_dir": data_dir, "token": token}))


def _also_deleted(demonstrations: bool) -> str:
    return f"with its checkpoints, exports{', demonstrations' if demonstrations else ''} and stored play"


def _confirm(question: str, yes: bool) -> None:
    try:
        is_confirmed = yes or typer.confirm(question)
    except typer.Abort:
        print(file=sys.stderr)
        is_confirmed = False
    if not is_confirmed:
        raise InputError("nothing was changed; --yes confirms without a question")


def _describe(policy: dict[str, Any]) -> str:
    if policy["version"] is None:
        return f"{policy['name']}: {policy['state']}"
    figures = [f"version {policy['version']}", f"{policy['steps_trained']:,} steps"]
    if policy["return_mean"] is not None:
        figures.append(f"return {policy['return_mean']:.4g}")
    if policy["best"]:
        figures.append(f"best version {policy['best']['version']}")
    figures += [f"{policy['clients']} connected", policy["state"]]
    kept = [*map(str, policy["older_versions"]), f"{policy['oldest_recent_version']} to {policy['version']}"]
    return f"{policy['name']}: {', '.join(figures)}\n  versions kept: {', '.join(kept)}"
