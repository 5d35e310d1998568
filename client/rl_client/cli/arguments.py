"""The flags of `rl-client`."""

import argparse
import ast
import contextlib
import math
from functools import partial
from importlib.metadata import version

from rl_client.bridge import godot, json_lines
from rl_client.envs.many.loading import MAX_ENVS
from rl_shared.protocol.messages import DEFAULT_POLICY

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rl-client", description="Play games for a remote learner.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("doctor", help="check a join link, measure it, and suggest caps")
    command.add_argument("link", metavar="LINK", help="the link that the server printed")
    command.add_argument("--token", help="needed if the link has none (default: RL_TOKEN)")
    _add_play_flags(
        commands.add_parser("play", help="drive a Gymnasium, gym or PettingZoo environment until Ctrl+C")
    )
    _add_bridge_flags(commands.add_parser("bridge", help="play for a game in any engine or language"))
    for each in (parser, *commands.choices.values()):
        each.add_argument("--version", action="version", version=f"rl-client {version('rl-client')}")
    return parser


def _add_policy_flags(command: argparse.ArgumentParser) -> None:
    """Adds the flags that `play` and `bridge` share."""
    add, source = command.add_argument, command.add_mutually_exclusive_group(required=True).add_argument
    source("--server", metavar="LINK", help="the link that the server printed")
    source("--file", metavar="FILE", help="play without a server, from what rl-server export wrote")
    scoring = command.add_mutually_exclusive_group().add_argument
    scoring("--evaluate", action="store_true", help="take the likeliest actions, and report only returns")
    scoring("--evaluate-every", metavar="N", type=_above_one, help="do that in every Nth episode, from 2 up")
    add("--token", help="needed if the link has none (default: RL_TOKEN)")
    add("--max-upload", metavar="RATE", help="cap on what this client sends, such as 256kbit")
    add("--max-download", metavar="RATE", help="cap on what the server sends to this client")
    add(
        "--frames",
        choices=("auto", "exact"),
        default="auto",
        help="auto lets pictures lose detail if the link cannot carry them, where exact makes steps late",
    )
    add("--downscale", metavar="N", type=_natural, default=1, help="divide the sides of images by this")
    add("--bits", metavar="N", type=_natural, default=8, help="keep this many bits of each pixel, 1 to 8")
    add("--frame-stack", metavar="N", type=_natural, default=1, help="show the model the last N observations")
    add("--previous-actions", metavar="N", type=_natural, default=0, help="show the model the last N actions")
    add(
        "--invalid",
        choices=("raise", "repair"),
        default="raise",
        help="repair clamps choices that are out of range and replaces NaNs, where raise refuses them",
    )
    add("--policy", default=DEFAULT_POLICY, help="which of the server's policies to train")
    add("--name", help="how the server lists this client (default: host and process id)")
    add("--cache-dir", metavar="DIR", help="where to keep the last policy (default: the user's cache)")
    add(
        "--timeout",
        metavar="S",
        type=_positive,
        default=120.0,
        help="wait for a first worker or policy, or its next bytes",
    )


def _add_play_flags(command: argparse.ArgumentParser) -> None:
    add, repeated = command.add_argument, partial(command.add_argument, action="append", default=[])
    add("env", metavar="ENV_ID", help="an id such as CartPole-v1, module:id, or module:factory")
    repeated("--env-arg", metavar="KEY=VALUE", type=_env_argument, help="pass this to the id or the factory")
    _add_policy_flags(command)
    add(
        "--fps", metavar="N", type=_positive, help="play in real time (default: as fast as the learner takes)"
    )
    add("--episodes", metavar="N", type=_natural, help="stop after this many")
    repeated(
        "--policy-of",
        metavar="AGENT=NAME",
        type=_policy_of,
        help="one agent's policy, or its file (default: agents whose spaces match share one)",
    )
    add("--self-play", action="store_true", help="one side of a PettingZoo game may be a past version")
    add(
        "--team",
        metavar="AGENT,AGENT",
        type=_names,
        default=[],
        help="one side's agents in self-play (default: by their names)",
    )
    watching = command.add_mutually_exclusive_group().add_argument
    watching("--render", action="store_true", help="show the game, or the first of several")
    watching("--video", metavar="DIR", help="record each of its episodes as an MP4 file")
    add("--seed", metavar="N", type=_natural, help="seeds the environment and the sampling of actions")
    many = command.add_argument_group("several games")
    add = many.add_mutually_exclusive_group().add_argument
    add("--num-envs", metavar="N", type=_env_count, help="step this many in one process, and act in batches")
    add(
        "--targets",
        metavar="VALUE",
        nargs="+",
        action="extend",
        help="call the factory with each, such as PIDs, each in its own process",
    )
    add("--copies", metavar="N", type=_natural, help="make this many games alike, each in its own process")
    add = many.add_argument
    add(
        "--hang-timeout", metavar="S", type=_positive, default=300.0, help="restart a game after this silence"
    )


def _add_bridge_flags(command: argparse.ArgumentParser) -> None:
    add, channel = command.add_argument, command.add_mutually_exclusive_group().add_argument
    ports = f"{json_lines.DEFAULT_PORT}, or {godot.DEFAULT_PORT} for godot"
    channel("--port", metavar="N", type=_port, help=f"listen here, on loopback (default: {ports})")
    channel("--stdio", action="store_true", help="talk to one game on standard input and output")
    add("--protocol", choices=("json", "godot"), default="json", help="JSON lines, or Godot RL Agents")
    _add_policy_flags(command)
    add(
        "--policy-of",
        metavar="NAME=POLICY",
        type=_policy_of,
        action="append",
        default=[],
        help="the server's policy, or the file, for a policy that the game names",
    )
    add(
        "--wait-for-learner",
        action="store_true",
        help="slow a game that outruns real time to what the learner takes, while the server is reachable",
    )
    add("--fps", metavar="N", type=_positive, help="the game's steps per second, for the policy's exports")
    add("--seed", metavar="N", type=_natural, help="seeds the sampling of actions")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _whole(text: str, least: int, most: float = math.inf) -> int:
    with contextlib.suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
    raise argparse.ArgumentTypeError(f"must be a whole number {bounds}, not {text!r}")


_natural, _port = partial(_whole, least=0), partial(_whole, least=0, most=65535)
_env_count = partial(_whole, least=1, most=MAX_ENVS)


def _above_one(text: str) -> int:
    if _natural(text) < 2:
        raise argparse.ArgumentTypeError("must be 2 or more; --evaluate evaluates in every episode")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name, then =, then a value")
    return key.strip(), value.strip()


def _names(text: str) -> list[str]:
    return [name for each in text.split(",") if (name := each.strip())]


def _policy_of(text: str) -> tuple[str, str]:
    if not (pair := _pair(text))[1]:
        raise argparse.ArgumentTypeError(f"{text!r} needs a policy after the =")
    return pair


def _env_argument(text: str) -> tuple[str, object]:
    """The value is read as a Python literal, or as true, false or none. Anything else stays text."""
    key, value = _pair(text)
    try:
        return key, _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError):
        return key, value
