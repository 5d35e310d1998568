"""What the server keeps on disk. Both files hold the token, so only their owner may read them."""

import secrets
import tempfile
from pathlib import Path

from rl_shared.errors import InputError


class DataFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def token(self) -> str:
        """The stored token, made on first use, so that a link outlives a restart."""
        token = self._read("token")
        if not token:
            token = secrets.token_hex(16)
            self._write("token", token)
        return token

    def link(self) -> str:
        link = self._read("link")
        if not link:
            raise InputError(f"no server has run with the data folder {self._path}; pass its --data-dir")
        return link

    def save_link(self, link: str) -> None:
        self._write("link", link)

    def _read(self, name: str) -> str:
        try:
            return (self._path / name).read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            return ""
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {name} in the data folder {self._path}: {error}") from error

    def _write(self, name: str, text: str) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            # A temporary file is born with mode 0600, and the rename is atomic.
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self._path, delete=False) as draft:
                draft.write(text + "\n")
            Path(draft.name).replace(self._path / name)
        except OSError as error:
            raise InputError(f"cannot write to the data folder {self._path}: {error.strerror}") from error
