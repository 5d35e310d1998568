"""Where each file lies, and how it is written: whole or not at all, and for its owner's eyes only."""

import hashlib
import os
import re
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rl_shared.errors import InputError


@dataclass(frozen=True)
class PolicyFiles:
    latest: Path
    best: Path
    demonstrations: Path


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def token(self) -> str:
        """The stored token, made on first use, so that a link outlives a restart."""
        token = self._read("token")
        if not token:
            token = secrets.token_hex(16)
            write_whole(self.path / "token", f"{token}\n".encode())
        return token

    def link(self) -> str:
        link = self._read("link")
        if not link:
            raise InputError(f"no server has run with the data folder {self.path}; pass its --data-dir")
        return link

    def save_link(self, link: str) -> None:
        write_whole(self.path / "link", f"{link}\n".encode())

    def policy(self, name: str) -> PolicyFiles:
        # A name comes from the wire. The hash keeps it unique, and what is left of it is only for the eye.
        readable, unique = re.sub(r"[^a-z0-9]+", "-", name.lower()), hashlib.sha256(name.encode()).hexdigest()
        folder = self.path / "policies" / f"{readable}-{unique[:12]}".lstrip("-")
        return PolicyFiles(folder / "latest.onnx", folder / "best.onnx", folder / "demonstrations.sqlite")

    def stored_policies(self) -> list[Path]:
        return sorted(self.path.glob("policies/*/latest.onnx"))

    def _read(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            return ""
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {name} in the data folder {self.path}: {error}") from error


def write_whole(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts) / path.name
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path} in the data folder: {error.strerror}") from error
