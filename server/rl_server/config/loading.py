"""Loads the settings, and reports all mistakes in one pass.

Flags override `--set` assignments, which override RL_* variables, which override the TOML file. A policy's
own value overrides a general one, wherever either comes from.
"""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rl_server.config.lessons import Lesson
from rl_server.config.settings import POLICY_KEYS, Settings
from rl_shared.errors import InputError
from rl_shared.protocol.messages import POLICY_NAME_RULE, is_policy_name

_MISSPELLING_SIMILARITY = 0.85
"""Other programs use RL_* too, so an unknown variable is a mistake only if its name is at least this similar
to a known one, by difflib's ratio."""


class SettingsError(InputError):
    """The settings are invalid. `problems` has one line for each mistake."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__("\n  ".join(["the settings are not usable:", *problems]))
        self.problems = problems


class _Entry(NamedTuple):
    key: str
    value: object
    source: str
    policy: str | None = None

    @property
    def prefix(self) -> str:
        return "" if self.policy is None else f"policies.{self.policy}."


def declared(section: type[BaseModel] = Settings, prefix: str = "") -> dict[str, FieldInfo]:
    """Returns every setting's pydantic field by its dotted key, such as `train.lr`."""
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if field.exclude:
            continue
        nested = isinstance(field.default, BaseModel)
        fields |= declared(type(field.default), f"{prefix}{name}.") if nested else {prefix + name: field}
    return fields


def variable_for(key: str) -> str:
    """Returns the name of a setting's environment variable, such as RL_TRAIN_LR for `train.lr`."""
    return "RL_" + key.upper().replace(".", "_")


def load(
    file: Path | None = None,
    environment: Mapping[str, str] | None = None,
    assignments: Sequence[str] = (),
    flags: Mapping[str, str | None] | None = None,
) -> Settings:
    """Merges and validates the sources, of which later ones take precedence. Raises `SettingsError`.

    `assignments` are the KEY=VALUE arguments of `--set`. A flag whose value is None was not given.
    """
    problems: list[str] = []
    entries = [
        *(_from_file(file, problems) if file else ()),
        *_from_environment(environment or {}, problems),
        *_from_assignments(assignments, problems),
        *(_Entry(k, v, "--" + k.replace("_", "-")) for k, v in (flags or {}).items() if v is not None),
    ]
    keys = list(declared())
    chosen: dict[str | None, dict[str, _Entry]] = {None: {}}
    for entry in entries:
        if problem := _key_problem(entry, key := _normalised(entry.key), keys):
            problems.append(f"{entry.prefix}{entry.key} ({entry.source}): {problem}")
        else:
            chosen.setdefault(entry.policy, {})[key] = entry

    validated = {policy: _validated(own, problems) for policy, own in chosen.items()}
    if problems:
        raise SettingsError(problems)
    policies = {
        policy: {key: attrgetter(key)(validated[policy]) for key in own}
        for policy, own in chosen.items()
        if policy is not None
    }
    return validated[None].model_copy(update={"policies": policies})


def _normalised(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _key_problem(entry: _Entry, key: str, keys: Sequence[str]) -> str | None:
    if key.startswith("curriculum."):
        return "each lesson is a [[curriculum]] table, with two brackets"
    if key.partition(".")[0] == "policies":
        return "name a policy and then a setting, as in policies.NAME.train.lr"
    if key not in keys:
        return f"no such setting{_suggestion(key, keys)}"
    if entry.policy is not None and not is_policy_name(entry.policy):
        return POLICY_NAME_RULE
    if entry.policy is not None and key.partition(".")[0] not in POLICY_KEYS:
        return "this concerns the whole server, so no policy has its own"
    return None


def _validated(chosen: Mapping[str, _Entry], problems: list[str]) -> Settings:
    tree: dict[str, Any] = {}
    for key, entry in chosen.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = entry.value
    try:
        return Settings.model_validate(tree)
    except ValidationError as invalid:
        problems.extend(_explain(invalid, chosen))
        return Settings()


def _from_file(file: Path, problems: list[str]) -> Iterator[_Entry]:
    def flatten(table: dict[str, Any], prefix: str, policy: str | None = None) -> Iterator[_Entry]:
        for name, value in table.items():
            if not isinstance(value, dict):
                yield _Entry(prefix + name, value, str(file), policy)
            elif policy is None and _normalised(prefix) == "policies.":
                yield from flatten(value, "", name)
            else:
                yield from flatten(value, f"{prefix}{name}.", policy)

    try:
        yield from flatten(tomli.loads(file.read_text(encoding="utf-8-sig")), "")
    except OSError as error:
        problems.append(f"{file}: {error.strerror}")
    except UnicodeDecodeError:
        problems.append(f"{file}: not UTF-8 text; save it as UTF-8")
    except tomli.TOMLDecodeError as error:
        hint = "Text needs quotes, as in '256kbit', and single ones if it has a backslash"
        problems.append(f"{file}: not valid TOML: {error}. {hint}")


def _from_environment(environment: Mapping[str, str], problems: list[str]) -> Iterator[_Entry]:
    keys = {variable_for(key): key for key in declared()}
    # An empty variable counts as unset, since that is how .env files and Compose leave one out.
    for name, value in environment.items():
        if name.startswith("RL_") and value.strip():
            if key := keys.get(name.upper().replace("__", "_")):
                yield _Entry(key, value.strip(), name)
            elif name.upper().startswith("RL_POLICIES_"):
                problems.append(f"{name}: a variable cannot name a policy; use the file, or --set")
            elif near := difflib.get_close_matches(name, keys, 1, _MISSPELLING_SIMILARITY):
                problems.append(f"{name}: no such variable; did you mean {near[0]}?")


def _from_assignments(assignments: Sequence[str], problems: list[str]) -> Iterator[_Entry]:
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if equals:
            policy, key = _split_policy(key)
            yield _Entry(key, _unquoted(value), "--set", policy)
        else:
            problems.append(f"--set {assignment}: write it as KEY=VALUE, such as train.lr=0.001")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _split_policy(key: str) -> tuple[str | None, str]:
    """Splits `policies.NAME.KEY`. A name may have dots, so it ends where a setting's key begins."""
    first, *parts = key.split(".")
    if _normalised(first) != "policies" or len(parts) < 2:
        return None, key
    ends = (end for end in range(1, len(parts)) if _normalised(".".join(parts[end:])) in declared())
    end = next(ends, 1)
    return _unquoted(".".join(parts[:end])), ".".join(parts[end:])


def _suggestion(key: str, keys: Sequence[str]) -> str:
    def similarity(candidate: str) -> tuple[float, float]:
        # The last part of the key is also compared alone, so `lr` and `model.lr` both suggest `train.lr`.
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        word = difflib.SequenceMatcher(None, key.rpartition(".")[2], candidate.rpartition(".")[2]).ratio()
        return max(whole, word), whole

    nearest = max(keys, key=similarity)
    return f"; did you mean {nearest}?" if similarity(nearest)[0] >= 0.6 else "; docs/settings.md lists them"


def _explain(invalid: ValidationError, chosen: Mapping[str, _Entry]) -> Iterator[str]:
    """Yields a line for each invalid value, with its source. The token's value is secret, and is left out."""
    for error in invalid.errors():
        place, message = error["loc"], error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        key = "curriculum" if place[0] == "curriculum" else ".".join(x for x in place if isinstance(x, str))
        entry = chosen[key]
        if key == "curriculum" and len(place) > 1:
            shown = ", ".join([key, f"lesson {int(place[1]) + 1}", *map(str, place[2:])])
            if error["type"] == "extra_forbidden":
                message = f"a lesson has only {', '.join(Lesson.model_fields)}"
        else:
            shown = key if key == "token" else f"{key} = {entry.value!r:.200}"
        yield f"{entry.prefix}{shown} ({entry.source}): {message}"
