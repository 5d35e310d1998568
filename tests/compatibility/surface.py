"""Lists the names that users' programs, scripts and dashboards depend on, one fact on each line."""

import argparse
import dataclasses
import inspect
from typing import get_args, get_type_hints

from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

import rl_client
from rl_client.cli.arguments import make_parser
from rl_server import config
from rl_server.cli.commands import app
from rl_shared.protocol.messages import Message
from tests.support import models
from tests.support.games import play
from tests.support.waiting import eventually

_TUNED = "train.", "imitation.", "stream.kl_fraction"
"""A release may tune the defaults of these settings."""
_SPECIAL_METHODS = "__init__", "__call__", "__enter__", "__exit__"
SERVER_SETTINGS = "stop.steps=300", "imitation.epochs=0", "on_update=tests.support.models:keep_status"


def python_api():
    for name in rl_client.__all__:
        kind = getattr(rl_client, name)
        yield f"class {kind.__module__}.{name}"
        yield from (f"class {name} derives from {base.__name__}" for base in kind.__mro__[1:-1])
        if dataclasses.is_dataclass(kind):
            yield from (f"attribute {name}.{field.name}" for field in dataclasses.fields(kind))
        # Only the library constructs these two.
        hidden = ["__init__"] if name in ("Episode", "Status") else []
        for member, value in vars(kind).items():
            if member in hidden or (member.startswith("_") and member not in _SPECIAL_METHODS):
                continue
            if inspect.isfunction(value):
                yield from _signature(f"{name}.{member}", value)
            else:
                yield f"attribute {name}.{member}"


def _signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    gathering = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in gathering]
    yield f"method {name} requires ({', '.join(required)})"
    for place, each in enumerate(parameters):
        how = f"at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"method {name} takes {each.name}{default}, {how}"


def commands():
    yield from _client_command("rl-client", make_parser())
    yield from _server_command("rl-server", get_command(app))


def _client_command(name, parser):
    yield f"command {name} requires {[each.dest for each in parser._actions if each.required]}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from _client_command(f"{name} {word}", command)
        for flag in action.option_strings:
            yield f"command {name} {flag}, default {action.default!r}"


def _server_command(name, command):
    yield f"command {name} requires {[each.name for each in command.params if each.required]}"
    yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    yield from (f"command {name} reads {each.envvar}" for each in command.params if each.envvar)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _server_command(f"{name} {word}", inner)


def settings():
    for key, field in config.declared().items():
        default = "" if key.startswith(_TUNED) else f", default {field.default}"
        yield f"setting {key} or {config.variable_for(key)}{default}"


def wire_messages():
    unvisited, visited = list(get_args(Message)), set()
    while unvisited:
        kind = unvisited.pop()
        unvisited += get_args(kind)
        if dataclasses.is_dataclass(kind) and kind not in visited:
            visited.add(kind)
            unvisited += get_type_hints(kind).values()
            fields, unset = dataclasses.fields(kind), dataclasses.MISSING
            required = [each.name for each in fields if each.default is each.default_factory is unset]
            yield f"message {kind.__name__} requires {required}"
            for each in fields:
                default = "" if each.default is unset else f" = {each.default!r}"
                yield f"message {kind.__name__}.{each.name}{default}"


def http_api(server):
    document = server.get("/openapi.json")
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            parameters = route.get("parameters", [])
            yield f"route {method.upper()} {path} requires {[p['name'] for p in parameters if p['required']]}"
            yield from (f"route {method.upper()} {path}?{each['name']}" for each in parameters)
    for name, schema in document["components"]["schemas"].items():
        yield from (f"json {name}.{key}: {_json_type(each)}" for key, each in schema["properties"].items())
    for path in ("/", "/docs"):
        yield f"page {path} answers {server.open(path).status}"


def _json_type(schema):
    if "anyOf" in schema:
        return " or ".join(map(_json_type, schema["anyOf"]))
    kind = schema.get("type") or schema["$ref"].rpartition("/")[2]
    inner = schema.get("items") or schema.get("additionalProperties")
    return f"{kind} of {_json_type(inner)}" if isinstance(inner, dict) else kind


def reported_figures(server, client):
    """Plays in every way first, since a figure is reported only once it has a value."""
    for training in (True, False):
        client.episode(training).end(metrics={"own": 1})
    demonstration = client.episode()
    demonstration.record([0, 0, 0, 0], 0)
    demonstration.end()
    eventually(lambda: server.policy()["demonstration_steps"] and server.policy()["evaluation_episodes"])
    while client.wait_for_learner(60):
        play(client, 10)
    eventually(lambda: server.get("/api/history")["steps"][-1:] == [server.policy()["steps_trained"]])

    # TensorBoard's tags are these same names.
    yield from (f"curve {name}" for name in server.get("/api/history")["series"])
    yield from (f"on_update gets status[{key!r}]" for key in models.STATUSES[-1])
    for family in text_string_to_metric_families(server.open("/metrics").read().decode()):
        if family.name.startswith("rl_"):
            yield f"prometheus {family.type} {family.name}"
            # Whether any step was dropped or skipped depends on the timing.
            samples = (each for each in family.samples if "reason" not in each.labels)
            yield from (f"prometheus {each.name} by {sorted(each.labels)}" for each in samples)


def everything(server, client):
    """`server` has `SERVER_SETTINGS`, and `client` has just joined it."""
    parts = python_api(), commands(), settings(), wire_messages(), http_api(server)
    return sorted({line for part in (*parts, reported_figures(server, client)) for line in part})
