"""One line of the report."""

import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

from logitpack.errors import Error


class Outcome(NamedTuple):
    check: str
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str


class Skip(Exception):
    """A check that cannot be made here."""


def attempt(check: str, test: Callable[[], str]) -> Outcome:
    """`test` raises, or says what it found."""
    try:
        return Outcome(check, "ok", test())
    except Skip as reason:
        return Outcome(check, "skipped", str(reason))
    except Exception as error:
        return failed(check, error)


def failed(check: str, error: Exception) -> Outcome:
    """Our own errors explain themselves. For any other, a bug report needs the traceback."""
    lines = [str(error)] if isinstance(error, Error) else traceback.format_exception(error)
    return Outcome(check, "FAILED", "".join(lines).rstrip())
