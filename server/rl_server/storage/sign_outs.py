"""The dashboard's cookies that have been signed out, so that a restart does not make them valid again."""

import json
import logging
import threading
from dataclasses import asdict, dataclass, field

from rl_server.storage.data_folder import DataFolder, NewerFormatError, StorageError
from rl_shared import schema
from rl_shared.errors import ProtocolError

_log = logging.getLogger(__name__)

MAX_SIGN_OUTS = 1024
_FILE, _FORMAT = "signed-out.json", 1


@dataclass(frozen=True)
class _Contents:
    """The file. The field names are its format, and times are Unix times."""

    format: int = _FORMAT
    cookies: dict[str, int] = field(default_factory=dict)
    """When each signed-out cookie expires, by its signature."""
    all_until: int = 0
    """Every cookie that expires by this time counts as signed out."""


class SignOuts:
    """The signed-out cookies that have not expired. The event loop reads it, and disk threads add to it."""

    def __init__(self, folder: DataFolder, latest_expiry: int) -> None:
        """`latest_expiry` is that of a cookie made just before now. A damaged file signs all of those out."""
        self._folder, self._adding = folder, threading.Lock()
        try:
            self._contents = self._read()
        except (ValueError, ProtocolError, StorageError) as error:
            _log.warning("%s is damaged (%s), so every browser is signed out.", folder.path / _FILE, error)
            self._contents = _Contents(all_until=latest_expiry)

    def includes(self, signature: str, until: int) -> bool:
        contents = self._contents
        return until <= contents.all_until or signature in contents.cookies

    def add(self, signature: str, until: int, now: float) -> None:
        """Raises `StorageError` if the file cannot be written. The sign-out then holds until a restart."""
        with self._adding:
            cookies, all_until = self._contents.cookies | {signature: until}, self._contents.all_until
            if len(cookies) > MAX_SIGN_OUTS:
                all_until = max(all_until, min(cookies.values()))
            kept = {each: expiry for each, expiry in cookies.items() if expiry > max(now, all_until)}
            self._contents = _Contents(cookies=kept, all_until=all_until)
            self._folder.write(_FILE, json.dumps(asdict(self._contents)))

    def _read(self) -> _Contents:
        contents: _Contents = schema.read(_Contents, json.loads(self._folder.read(_FILE) or "{}"), "it")
        if contents.format > _FORMAT:
            raise NewerFormatError(self._folder.path / _FILE, contents.format, _FORMAT)
        return contents
