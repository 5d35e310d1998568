"""The players' tokens, by name. A command may change them while the server runs."""

import contextlib
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import filelock

from rl_server.storage.data_folder import DataFolder, NewerFormatError, StorageError
from rl_shared import schema
from rl_shared.errors import InputError, ProtocolError
from rl_shared.protocol.messages import POLICY_NAME_RULE, is_policy_name

DEFAULT_PLAYER = "default"
MAX_PLAYERS = 1024
_FILE, _FORMAT = "players.json", 2
_MAX_NAME_LENGTH = 64


class Access(NamedTuple):
    """The contents of the players' file. Whoever has read it owns it."""

    tokens: dict[str, str]
    policies: dict[str, tuple[str, ...]]
    """The only policies that a player may play. One who is not listed may play any."""


class Players:
    """The file of players' tokens. The event loop reads it, and commands change it under a file lock."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder

    def tokens(self) -> dict[str, str]:
        """Reads the tokens from the file, by player name."""
        return self.access().tokens

    def access(self) -> Access:
        if not (text := self.folder.read(_FILE)):
            return Access({}, {})
        path = self.folder.path / _FILE
        try:
            stored = json.loads(text)
            if stored["format"] > _FORMAT:
                raise NewerFormatError(path, stored["format"], _FORMAT)
            tokens: dict[str, str] = schema.read(dict[str, str], stored["players"], "players")
            policies = schema.read(dict[str, tuple[str, ...]], stored.get("policies", {}), "policies")
        except (ValueError, TypeError, KeyError, ProtocolError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error
        return Access({name: token for name, token in tokens.items() if token}, policies)

    def file_signature(self) -> object:
        """Returns a value that changes whenever the file does.

        It is None if the file is missing or empty, as it briefly is while some editors save it.
        """
        try:
            status = (self.folder.path / _FILE).stat()
        except OSError:
            return None
        return (status.st_ino, status.st_mtime_ns, status.st_size) if status.st_size else None

    def token(self, name: str) -> str:
        return _find(self.tokens(), name)

    def ensure_default(self) -> None:
        """Adds the default player in a new data folder. A revoked default player is not added again."""
        if not self.folder.read(_FILE):
            self.add(DEFAULT_PLAYER)

    def add(self, name: str, policies: Sequence[str] = ()) -> str:
        """Adds a player, who is limited to `policies` if there are any. Returns the new token."""
        if not (0 < len(name := name.strip()) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise InputError(f"a player's name must be 1 to {_MAX_NAME_LENGTH} printable characters")
        with self._editing() as (tokens, limits):
            if name in tokens:
                raise InputError(
                    f"there is a player {name!r} already; `rl-server link --player` prints its link"
                )
            if len(tokens) >= MAX_PLAYERS:
                raise InputError(f"there are {MAX_PLAYERS} players, which is the limit; revoke one first")
            tokens[name] = secrets.token_hex(16)
            limits[name] = _checked(policies)
        return tokens[name]

    def limit(self, name: str, policies: Sequence[str]) -> None:
        """Replaces the policies that a player may play. With none, it may play any."""
        with self._editing() as (tokens, limits):
            _find(tokens, name)
            limits[name.strip()] = _checked(policies)

    def revoke(self, name: str) -> None:
        with self._editing() as (tokens, _):
            _find(tokens, name)
            del tokens[name.strip()]

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Access]:
        """Yields the file's contents under a lock, and then writes them back."""
        try:
            with filelock.FileLock(self.folder.path / "players.lock"):
                yield (access := self.access())
                stored: dict[str, object] = {"format": 1, "players": access.tokens}
                # Only limits raise the format, so that a release which would ignore them refuses the file.
                if limits := {name: x for name, x in access.policies.items() if x and name in access.tokens}:
                    stored |= {"format": _FORMAT, "policies": limits}
                self.folder.write(_FILE, json.dumps(stored, indent=1))
        except OSError as error:
            raise StorageError(f"cannot use the data folder {self.folder.path}: {error.strerror}") from error


def _checked(policies: Sequence[str]) -> tuple[str, ...]:
    if not all(map(is_policy_name, policies)):
        raise InputError(POLICY_NAME_RULE)
    return tuple(dict.fromkeys(policies))


def _find(tokens: dict[str, str], name: str) -> str:
    if name.strip() not in tokens:
        known = (
            f"the players are {', '.join(map(repr, tokens))}"
            if tokens
            else "`rl-server players add` makes one"
        )
        raise InputError(f"there is no player {name!r}; {known}")
    return tokens[name.strip()]
