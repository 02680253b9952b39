"""Checks on the options that callers pass. Each returns the value in its plain form."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from logitpack.errors import Error, InputError

T = TypeVar("T")


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be an integer, {bounds}, not {value!r:.60}")
    return int(value)


def number(name: str, value: Any, bounds: str, within: Callable[[float], bool]) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not within(float(value)):
        raise InputError(f"{name} must be a number {bounds}, not {value!r:.60}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def listed(name: str, values: Any) -> list[Any]:
    """Any iterable with an order, but not a string, which would be read letter by letter."""
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {type(values).__name__}; put one in [ ]")
    return list(values)


def with_way_to_cut(reason: str, way: str) -> str:
    """`embed` and `classify` name Python's keywords for cutting an input. `way` replaces them."""
    return re.sub(r'pass truncate_to=\d+, truncation_side="\w+"', way, reason)


def each_request(check: Callable[[Any], T], requests: Iterable[Any]) -> list[T]:
    """Apply `check` to each, naming the request that it refuses."""
    checked: list[T] = []
    try:
        for request in requests:
            checked.append(check(request))
    except InputError as error:
        raise InputError(error.reason, len(checked)) from None
    return checked


@contextmanager
def numbered(places: Sequence[int]) -> Iterator[None]:
    """An error about the nth of some inputs is raised under its place among all."""
    try:
        yield
    except Error as error:
        if error.request is None:
            raise
        raise type(error)(error.reason, places[error.request]) from None
