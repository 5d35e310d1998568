"""Parses a space from text, as Gymnasium prints it or as Python code writes it. Nothing is evaluated."""

import difflib
import math
import re
import warnings
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from gymnasium import error, spaces

from rl_shared.errors import ProtocolError
from rl_shared.spaces.description import MAX_DEPTH, MAX_ELEMENTS, build, describe

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#.*)
    |(?P<sign>(?<=\s)-(?=\S))
    |(?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
    |(?P<text>'[^'\\]*'|"[^"\\]*")
    |(?P<name>[A-Za-z_][\w.]*)
    |(?P<mark>\S)""",
    re.VERBOSE,
)
_MODULES = re.compile(r"^((gym|gymnasium|spaces|np|numpy|math)\.)+")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_DTYPES = ("bool_", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
_CONSTANTS = {"inf": math.inf, "True": 1, "False": 0, "None": None, "bool": bool, "int": np.int64} | {
    name: getattr(np, name) for name in (*_DTYPES, "float16", "float32", "float64")
}


def parse_space(text: object) -> spaces.Space[Any]:
    """Returns the space that the text describes, or raises a `ValueError` that explains what is wrong."""
    if not isinstance(text, str):
        raise ValueError("should be text, such as 'Box(-1, 1, (4,), float32)'")
    try:
        # Gymnasium warns whenever it rounds float64 bounds to a Box's float32.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return build(describe(_Parser(text).parse(), "it"))
    except (AssertionError, OverflowError, TypeError, ProtocolError, error.Error) as cause:
        raise ValueError(str(cause) or "is not a space that Gymnasium allows") from cause


class _Token(NamedTuple):
    kind: str | None
    text: str


class _Items(NamedTuple):
    """The items between a pair of brackets."""

    plain: list[Any]
    keyed: dict[Any, Any]
    """The items written as `key: value`."""
    named: dict[str, Any]
    """The items written as `name=value`."""
    commas: bool


class _Parser:
    """A recursive descent parser for the subset of Python expressions that spaces are written in.

    numpy prints arrays without commas, so `[1 -2]` holds two numbers, while `1-2` and `1 - 2` are
    subtractions.
    """

    def __init__(self, text: str) -> None:
        found = (_Token(match.lastgroup, match[0]) for match in _TOKEN.finditer(text))
        self._tokens = deque([*(token for token in found if token.kind != "blank"), _Token("end", "")])
        self._depth = self._elements = 0

    def parse(self) -> object:
        value = self._sum()
        if self._tokens[0].kind != "end":
            raise self._unexpected(self._tokens[0])
        return value

    def _sum(self) -> Any:
        value = self._product()
        while (plus := self._take("+")) or self._take("-"):
            value = value + self._product() if plus else value - self._product()
        return value

    def _product(self) -> Any:
        value = self._atom()
        while self._take("*"):
            factor = self._atom()
            for items, count in ((value, factor), (factor, value)):
                if isinstance(items, list | tuple | str) and isinstance(count, int):
                    self._count_elements(_size(items) * count)
            value = value * factor
        return value

    def _atom(self) -> Any:
        negative = self._take("-") or self._take("-", "sign")
        kind, text = token = self._tokens.popleft()
        value: Any
        if kind == "number":
            value = float(text) if re.search("[.eE]", text) else int(text)
        elif kind == "text":
            value = text[1:-1]
        elif kind == "name":
            value = self._constant_or_call(_MODULES.sub("", text))
        elif text in _CLOSERS:
            items, keyed, _, commas = self._items(_CLOSERS[text], keys=text == "{", keywords=False)
            grouped = items[0] if len(items) == 1 and not commas else tuple(items)
            value = {"{": keyed, "[": items, "(": grouped}[text]
        else:
            raise self._unexpected(token)
        return -value if negative else value

    def _constant_or_call(self, name: str) -> Any:
        constructors = {
            "Box": self._box,
            "Discrete": spaces.Discrete,
            "MultiDiscrete": spaces.MultiDiscrete,
            "MultiBinary": spaces.MultiBinary,
            "Dict": spaces.Dict,
            "Tuple": _tuple,
            "array": np.array,
            "float": float,
        }
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name not in constructors:
            similar = difflib.get_close_matches(name, [*constructors, *_CONSTANTS], 1)
            hint = (
                f"did you mean {similar[0]}?" if similar else "write out its value, as print(space) shows it"
            )
            raise ValueError(f"the name {name} is not known here; {hint}")
        if not self._take("("):
            if name == "float":
                return np.float64
            raise ValueError(f"{name} needs its arguments, in parentheses")
        items, keyed, keywords, _ = self._items(")", keys=name == "Dict", keywords=True)
        constructor: Any = constructors[name]
        return constructor(*items, *([list(keyed.items())] if keyed else []), **keywords)

    def _items(self, closer: str, *, keys: bool, keywords: bool) -> _Items:
        self._depth += 1
        if self._depth > 2 * MAX_DEPTH:
            raise ValueError(f"a space may be nested at most {MAX_DEPTH} deep")
        items: list[Any] = []
        keyed: dict[Any, Any] = {}
        named: dict[str, Any] = {}
        commas = gaps = False
        while not self._take(closer):
            if keywords and self._tokens[0].kind == "name" and self._tokens[1].text == "=":
                name, _ = self._tokens.popleft(), self._tokens.popleft()
                _add(named, name.text, self._sum())
            else:
                value = self._sum()
                if keys and self._take(":"):
                    _add(keyed, value, self._sum())
                elif closer == "}":
                    raise self._unexpected(self._tokens[0])
                else:
                    items.append(value)
            if self._take(","):
                commas = True
            elif self._tokens[0].text != closer:
                gaps = True
            if gaps and (commas or closer != "]"):
                raise self._unexpected(self._tokens[0], "; is a comma missing?")
        self._depth -= 1
        return _Items(items, keyed, named, commas)

    def _box(self, low: Any, high: Any, shape: Any = None, dtype: Any = np.float32) -> spaces.Box:
        if shape is not None:
            if not (isinstance(shape, list | tuple) and all(type(side) is int for side in shape)):
                raise ValueError(f"a Box's shape should be like (4,) or (84, 84, 3), not {shape!r:.40}")
            self._count_elements(math.prod(shape))
        low, high = (np.array(bound) if isinstance(bound, list | tuple) else bound for bound in (low, high))
        # The printed form of float32's largest value is slightly out of range, so the bounds are cast first.
        if np.dtype(dtype).kind == "f":
            low, high = (np.array(bound, dtype)[()] for bound in (low, high))
        return spaces.Box(low, high, shape, dtype)

    def _count_elements(self, elements: int) -> None:
        """Limits the total size of what is built, so that a short text cannot exhaust memory."""
        self._elements += abs(elements)
        if self._elements > 4 * MAX_ELEMENTS:
            raise ValueError(f"a space may have at most {MAX_ELEMENTS:,} elements")

    def _take(self, mark: str, kind: str = "mark") -> bool:
        """Consumes the next token if it is this one, and returns whether it was."""
        found = self._tokens[0] == (kind, mark)
        if found:
            self._tokens.popleft()
        return found

    def _unexpected(self, token: _Token, hint: str = "") -> ValueError:
        if token.kind == "end":
            return ValueError("it ends too soon; is a bracket missing?")
        if token.text == ".":
            return ValueError("numpy left out part of an array here; write it like [0] * 2000 + [1] * 5")
        return ValueError(f"did not expect {token.text!r:.40}{hint}")


def _tuple(*parts: Any, **keywords: Any) -> spaces.Tuple:
    """Builds a Tuple from separate parts (the printed form) or from one sequence (the Python form)."""
    if len(parts) == 1 and not isinstance(parts[0], spaces.Space):
        return spaces.Tuple(parts[0], **keywords)
    return spaces.Tuple(keywords.pop("spaces") if not parts and "spaces" in keywords else parts, **keywords)


def _add(pairs: dict[Any, Any], key: object, value: object) -> None:
    if key in pairs:
        raise ValueError(f"{key!r} is given twice")
    pairs[key] = value


def _size(value: object) -> int:
    if isinstance(value, list | tuple):
        return max(1, sum(map(_size, value)))
    return len(value) if isinstance(value, str) else 1
