"""Parses `--targets`: the values, such as process ids, that are passed to the factory of each environment."""

import os
import re
from collections.abc import Sequence

from rl_shared.errors import InputError

MAX_WORKERS = 256

_NUMBER = re.compile(r"[0-9]{1,20}")
_NUMBERS = re.compile(r"[0-9,\s]*")


def read_targets(words: Sequence[str]) -> list[int | str]:
    """Returns the targets in the command line's words. Raises `InputError` if one is named twice.

    Whole numbers may be separated by commas, and become `int` unless they have leading zeros. Any other word
    is one target, exactly as it was typed.
    """
    texts = [
        text
        for word in words
        for text in (word.replace(",", " ").split() if _NUMBERS.fullmatch(word) else [word])
    ]
    check_count(len(texts))
    seen = set()
    for text in texts:
        # 012 and 12 name the same process, and on Windows C:/a and c:\A name the same file.
        identity = int(text) if _NUMBER.fullmatch(text) else os.path.normcase(text)
        if identity in seen:
            raise InputError(f"the target {text} is named twice, and two games must not drive one program")
        seen.add(identity)
    return [int(text) if _NUMBER.fullmatch(text) and str(int(text)) == text else text for text in texts]


def check_count(count: int) -> int:
    """Returns `count` if it is an allowed number of workers, and raises `InputError` otherwise."""
    if not 1 <= count <= MAX_WORKERS:
        raise InputError(f"that makes {count} games, but there must be 1 to {MAX_WORKERS}")
    return count
