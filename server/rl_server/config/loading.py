"""Loads the settings, and reports all mistakes in one pass.

Flags override `--set` assignments, which override RL_* variables, which override the TOML file.
"""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rl_server.config.settings import Settings
from rl_shared.errors import InputError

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


def declared(section: type[BaseModel] = Settings, prefix: str = "") -> dict[str, FieldInfo]:
    """Returns every setting's pydantic field by its dotted key, such as `train.lr`."""
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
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
    chosen: dict[str, _Entry] = {}
    for entry in entries:
        key = entry.key.strip().lower().replace("-", "_")
        if key in keys:
            chosen[key] = entry
        else:
            problems.append(f"{entry.key} ({entry.source}): no such setting{_suggestion(key, keys)}")

    tree: dict[str, Any] = {}
    for key, entry in chosen.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = entry.value
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as invalid:
        raise SettingsError(problems + list(_explain(invalid, chosen))) from None
    if problems:
        raise SettingsError(problems)
    return settings


def _from_file(file: Path, problems: list[str]) -> Iterator[_Entry]:
    def flatten(table: dict[str, Any], prefix: str) -> Iterator[_Entry]:
        for name, value in table.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{name}.")
            else:
                yield _Entry(prefix + name, value, str(file))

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
            elif near := difflib.get_close_matches(name, keys, 1, _MISSPELLING_SIMILARITY):
                problems.append(f"{name}: no such variable; did you mean {near[0]}?")


def _from_assignments(assignments: Sequence[str], problems: list[str]) -> Iterator[_Entry]:
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if equals:
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
            yield _Entry(key, value[1:-1] if quoted else value, "--set")
        else:
            problems.append(f"--set {assignment}: write it as KEY=VALUE, such as train.lr=0.001")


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
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        entry = chosen[key]
        shown = key if key == "token" else f"{key} = {entry.value!r:.200}"
        message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        yield f"{shown} ({entry.source}): {message}"
