"""Decides what happens to a value that does not fit its space: it is refused, or repaired and counted."""

import logging
import threading
from typing import Literal

import numpy as np

from rl_shared.errors import InputError
from rl_shared.packing import Array
from rl_shared.spaces.description import subscript

_log = logging.getLogger(__name__)

Mode = Literal["raise", "repair"]
_MAX_WARNINGS = 4096


class InvalidValues:
    """One client's `invalid` setting, with its warnings and its count. Any thread may use it."""

    def __init__(self, mode: str = "raise", *, silent: bool = False) -> None:
        """A `silent` one never warns. It is for trying values that will be checked again."""
        if mode not in ("raise", "repair"):
            raise InputError(f"invalid is {mode!r}, but must be 'raise' or 'repair'")
        self.repairs = mode == "repair"
        self.count = 0
        """How many values have been repaired."""
        self._silent, self._warned, self._lock = silent, set[str](), threading.Lock()

    def report(self, valid: Array, name: str, values: Array, problem: str) -> None:
        """Raises `InputError` for the first element of the field `name` that is not `valid`.

        If values are repaired, it counts them and returns, and the caller must replace them.
        """
        message = f"{first_failure(valid, name, values)}, {problem}"
        if not self.repairs:
            raise InputError(message)
        with self._lock:
            self.count += int(valid.size - np.count_nonzero(valid))
        self.warn_once(name, f"{message}. Such values of {name} are repaired, with no further warning.")

    def warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            if self._silent or topic in self._warned or len(self._warned) >= _MAX_WARNINGS:
                return
            self._warned.add(topic)
        _log.warning("%s", message)


def require(valid: Array, name: str, values: Array, problem: str) -> None:
    """Raises `InputError` unless `valid` is true everywhere. The message names the first invalid element."""
    if not all_true(valid):
        raise InputError(f"{first_failure(valid, name, values)}, {problem}")


def all_true(valid: Array) -> bool:
    """Computes `valid.all()`, in a third of the time on small arrays."""
    return bool(np.count_nonzero(valid) == valid.size)


def first_failure(valid: Array, name: str, values: Array) -> str:
    index = tuple(np.argwhere(~valid)[0])
    return f"{name}{subscript(index)} is {values[index]!s}"
