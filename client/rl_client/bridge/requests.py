"""Reads a game's line of JSON, and checks all that can be checked without knowing its policies."""

import difflib
import json
from collections.abc import Collection
from typing import Any, NamedTuple

from rl_client.bridge.agents import OPENING_FIELDS, AgentError, Entry
from rl_client.client import parse_cap
from rl_client.match import SCORES
from rl_shared.errors import InputError
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.parse import parse_space

_CAPS = "max_upload", "max_download"
_SPACES = "observation_space", "action_space"
_LINE_FIELDS = {"hello", "agents", "status", *_CAPS}
_USUAL_FIELDS = {"observation", "reward", "mask"}
_FLAGS = "done", "truncated", "abandon", "training", "explore"
_ENTRY_FIELDS = {*_USUAL_FIELDS, *_FLAGS, *OPENING_FIELDS, "action", "metrics", "result"}


class Hello(NamedTuple):
    """A game's request to play a policy."""

    policy: str | None
    spaces: Spaces | None


class Request(NamedTuple):
    """Any other line."""

    agents: dict[str, Entry] | None
    wants_status: bool
    caps: dict[str, str | None]
    """The caps to change. None lifts one."""


def decode(line: bytes) -> dict[str, Any]:
    try:
        message = _DECODER.decode(line.decode("utf-8-sig"))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"the line is not JSON in UTF-8: {error}") from None
    if not isinstance(message, dict):
        raise InputError('the line must be an object, such as {"agents": {...}}')
    return message


def read(message: dict[str, Any]) -> Hello | Request:
    fields = _fields("the line", message, _LINE_FIELDS)
    if "hello" in fields:
        if fields.keys() - {"hello"}:
            raise InputError("hello must be alone in its line")
        return _hello(_fields("hello", fields["hello"], {"policy", *_SPACES}))
    agents = None
    if "agents" in fields:
        if isinstance(fields["agents"], list) and fields["agents"]:
            raise InputError("agents is a list, but must be an object. In Lua, make the ids strings")
        agents = {name: _entry(name, each) for name, each in _object("agents", fields["agents"]).items()}
    caps = {name: _cap(name, fields[name]) for name in _CAPS if name in fields}
    return Request(agents, _flag("status", fields.get("status", False)), caps)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The second of two entries for an agent would otherwise replace the first, and lose its reward."""
    if len(unique := dict(pairs)) < len(pairs):
        repeated = next(key for key, _ in pairs if unique.pop(key, pairs) is pairs)
        raise InputError(f"the key {repeated!r:.80} is given twice")
    return unique


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _hello(fields: dict[str, Any]) -> Hello:
    spaces = []
    for name in [each for each in _SPACES if each in fields]:
        try:
            spaces.append(parse_space(fields[name]))
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
    if len(spaces) == 1:
        raise InputError("hello needs both observation_space and action_space, or neither")
    policy = _name("policy", fields["policy"]) if "policy" in fields else None
    return Hello(policy, Spaces(spaces[0], spaces[1]) if spaces else None)


def _entry(agent: str, given: Any) -> Entry:
    if isinstance(given, dict) and given.keys() <= _USUAL_FIELDS:
        return Entry(**given)
    try:
        fields = _fields("the entry", given, _ENTRY_FIELDS)
        fields |= {name: _flag(name, fields[name]) for name in _FLAGS if name in fields}
        opening = {name: fields.pop(name) for name in OPENING_FIELDS if name in fields}
        opening |= {name: _name(name, value) for name, value in opening.items() if name not in _FLAGS}
        entry = Entry(**fields, opening=opening)
        entry.done |= entry.truncated
        if entry.metrics is not None:
            entry.metrics = _object("metrics", entry.metrics) or None
        _require_agreement(entry, opening)
    except InputError as error:
        raise AgentError(agent, error) from None
    return entry


def _require_agreement(entry: Entry, opening: Collection[str]) -> None:
    if entry.result is not None and not (isinstance(entry.result, str) and entry.result in SCORES):
        raise InputError(f'result is {entry.result!r:.80}, but must be "win", "loss" or "draw"')
    if not entry.done and (entry.metrics is not None or entry.result is not None):
        raise InputError(f"{'result' if entry.metrics is None else 'metrics'} goes with done")
    if entry.done and entry.abandon:
        raise InputError("abandon cannot go with done")
    if entry.action is not None and (entry.observation is None or entry.done):
        raise InputError("action needs the observation that it was chosen for, in an entry without done")
    if "opponent_of" in opening and "teammate_of" in opening:
        raise InputError("opponent_of cannot go with teammate_of")


def _object(name: str, value: Any) -> dict[str, Any]:
    """Lua cannot tell an empty object from an empty list."""
    if not (isinstance(value, dict) or value == []):
        raise InputError(f"{name} must be an object, but is {json.dumps(value):.60}")
    return value or {}


def _fields(name: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """Returns an object's fields, without those that are null."""
    for key in (fields := _object(name, value)):
        if key not in known:
            similar = difflib.get_close_matches(key[:80], known, 1)
            hint = f"did you mean {similar[0]}?" if similar else f"it may have {', '.join(sorted(known))}"
            raise InputError(f"{name} has the unknown field {key!r:.80}; {hint}")
    return {key: each for key, each in fields.items() if each is not None}


def _flag(name: str, value: object) -> bool:
    """AutoHotkey and GameMaker write 1 and 0."""
    if value not in (True, False):
        raise InputError(f"{name} is {json.dumps(value):.60}, but must be true or false")
    return bool(value)


def _name(field: str, value: object) -> str:
    """An id that is a number is text as a key, and stays a number as a value."""
    if type(value) not in (str, int):
        raise InputError(f"{field} is {json.dumps(value):.60}, but must be a name")
    return str(value)


def _cap(name: str, rate: object) -> str | None:
    if (text := str(rate).strip()).lower() == "none":
        return None
    parse_cap(name, text)
    return text
