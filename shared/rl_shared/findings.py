"""The results that `rl-server doctor` and `rl-client doctor` print."""

from typing import NamedTuple


class Finding(NamedTuple):
    """The result of one check, with optional advice. It is immutable, so any thread may read it."""

    subject: str
    text: str
    advice: str = ""
    failed: bool = False

    def __str__(self) -> str:
        line = f"{'FAIL' if self.failed else 'ok':<6}{self.subject:<13}{self.text}"
        return f"{line}\n{'':<19}{self.advice}" if self.advice else line
