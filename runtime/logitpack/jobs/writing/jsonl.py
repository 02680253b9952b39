"""Rows as strict JSON Lines in UTF-8."""

import base64
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from logitpack.jobs.rows import Fields

_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # legal in JSON, but some readers split at them


def _as_text(value: Any) -> str:
    """Parquet's bytes, decimals and times, which JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_text)


def encode_rows(rows: Iterable[Fields]) -> bytes:
    return "".join(f"{to_json(row)}\n" for row in rows).encode(errors="backslashreplace")


def to_json(value: Any) -> str:
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        text = _ENCODER.encode(_finite(value))
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
