"""The entries of the `curriculum` setting: what games are told, and when a policy goes on to the next."""

import json
import math
from typing import Annotated, Any

import tomli
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from rl_server.config.section import Section
from rl_shared.protocol import messages
from rl_shared.protocol.messages import MAX_PARAMETER

_MAX_LESSONS, _MAX_PARAMETER_BYTES = 256, 16_384
_RANGE = "{ min = 0, max = 1 }"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= MAX_PARAMETER


def _is_fixed(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_fixed, value))
    return isinstance(value, str | bool) or _is_number(value)


def _check_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    for name, value in parameters.items():
        if not isinstance(value, dict):
            if not _is_fixed(value):
                raise ValueError(f"{name!r} should be a number, text, true, false, or a list of those")
        elif value.keys() != {"min", "max"} or not all(map(_is_number, value.values())):
            raise ValueError(f"{name!r} should be a range of two numbers, such as {_RANGE}")
        elif value["min"] > value["max"]:
            raise ValueError(f"{name!r} has a min above its max")
    if len(json.dumps(parameters)) > _MAX_PARAMETER_BYTES:
        raise ValueError(f"should take at most {_MAX_PARAMETER_BYTES:,} bytes")
    return parameters


def _bounds(goal: object) -> tuple[float, float]:
    bounds: dict[str, Any] = goal if isinstance(goal, dict) else {"min": goal}
    if not (bounds and bounds.keys() <= {"min", "max"} and all(map(_is_number, bounds.values()))):
        raise ValueError("should be the lowest mean that passes, or a bound such as { max = 2 }")
    return bounds.get("min", -math.inf), bounds.get("max", math.inf)


class Lesson(Section):
    """One `[[curriculum]]` entry. It is passed once all of its goals are met."""

    parameters: Annotated[dict[str, Any], AfterValidator(_check_parameters)] = Field(default_factory=dict)
    return_mean: float | None = None
    metrics: dict[str, Annotated[tuple[float, float], PlainValidator(_bounds)]] = Field(default_factory=dict)
    """The lowest and highest mean that passes, for some of the game's own numbers."""
    episodes: int = Field(default=100, ge=1, le=100)
    """How many of the latest episodes the means are taken over."""

    def message(self, number: int) -> messages.Lesson:
        fixed = {name: each for name, each in self.parameters.items() if not isinstance(each, dict)}
        ranges = {name: (x["min"], x["max"]) for name, x in self.parameters.items() if name not in fixed}
        return messages.Lesson(number, fixed, ranges)


def _parse_list(value: object) -> object:
    """`--set` and variables give the list as TOML text."""
    if not isinstance(value, str):
        return value
    try:
        return tomli.loads(f"lessons = {value}")["lessons"]
    except tomli.TOMLDecodeError:
        raise ValueError(
            "should be a list such as [{parameters = {size = 3}, return_mean = 1}, {}]"
        ) from None


def _require_goals(lessons: tuple[Lesson, ...]) -> tuple[Lesson, ...]:
    for number, lesson in enumerate(lessons[:-1], 1):
        if lesson.return_mean is None and not lesson.metrics:
            raise ValueError(f"lesson {number} needs return_mean or metrics, or the next is never reached")
    return lessons


Lessons = Annotated[
    tuple[Lesson, ...],
    BeforeValidator(_parse_list),
    Field(max_length=_MAX_LESSONS),
    AfterValidator(_require_goals),
]
