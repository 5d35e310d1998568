"""The values that a command line gives to its games, one each."""

import os
import re
from collections.abc import Sequence

from rl_shared.errors import InputError

MAX_WORKERS = 256

_NUMBER = re.compile(r"[0-9]{1,20}")
_NUMBERS = re.compile(r"[0-9,\s]*")


def read_targets(words: Sequence[str]) -> list[int | str]:
    """Whole numbers become `int`, and commas may part them. Any other word is one target, as it was typed."""
    texts = [
        text
        for word in words
        for text in (word.replace(",", " ").split() if _NUMBERS.fullmatch(word) else [word])
    ]
    check_count(len(texts))
    seen = set()
    for text in texts:
        # 012 and 12 are one process, and on Windows C:/a and c:\A are one file.
        identity = int(text) if _NUMBER.fullmatch(text) else os.path.normcase(text)
        if identity in seen:
            raise InputError(f"the target {text} is named twice, and two games must not drive one program")
        seen.add(identity)
    return [int(text) if _NUMBER.fullmatch(text) and str(int(text)) == text else text for text in texts]


def check_count(count: int) -> int:
    if not 1 <= count <= MAX_WORKERS:
        raise InputError(f"that makes {count} games, but there must be 1 to {MAX_WORKERS}")
    return count
