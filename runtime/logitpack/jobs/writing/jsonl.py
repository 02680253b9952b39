"""Rows as strict JSON Lines in UTF-8."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from logitpack.jobs.rows import Fields
from logitpack.jobs.task import Scored, Task

if TYPE_CHECKING:
    from logitpack.model import Model

_PIECE = 1 << 16  # the most numbers of one array that are Python objects at a time
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # legal in JSON, but some readers split at them


def _jsonable(value: Any) -> Any:
    """Arrays become lists. Parquet's bytes, decimals and times, which JSON lacks, become text."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_jsonable)


def write_stream(
    stream: IO[bytes], batches: Iterable[list[Scored]], task: Task, model: Model
) -> None:
    for batch in batches:
        stream.writelines(encode_batch(batch, task, model))
        stream.flush()


def encode_batch(batch: list[Scored], task: Task, model: Model) -> Iterator[bytes]:
    """The batch's lines, in small pieces: as JSON, a number takes many times its own memory."""
    for scored in batch:
        if scored.line:
            yield scored.line
            continue
        fields, result = scored.request.fields, task.result(scored, model)
        if _count_numbers(result) <= _PIECE:
            yield encode_rows([fields | {task.key: result}])
            continue
        start = to_json(fields | {task.key: None}).removesuffix("null}")
        yield start.encode(errors="backslashreplace")
        yield from (piece.encode(errors="backslashreplace") for piece in _pieces(result))
        yield b"}\n"


def _count_numbers(value: Any) -> int:
    """The total size of the arrays in a result."""
    if isinstance(value, dict | list):
        return sum(map(_count_numbers, value.values() if isinstance(value, dict) else value))
    return value.size if isinstance(value, np.ndarray) else 0


def _pieces(value: Any) -> Iterator[str]:
    """What `to_json` would give for a result, a part at a time."""
    if isinstance(value, dict):
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{to_json(key)}: "
            yield from _pieces(each)
        yield "}"
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for index, each in enumerate(value):
            yield ", " if index else "["
            yield from _pieces(each)
        yield "]"
    elif isinstance(value, np.ndarray):
        step = max(_PIECE // math.prod(value.shape[1:]), 1)
        yield "["
        for start in range(0, len(value), step):
            yield (", " if start else "") + to_json(value[start : start + step].tolist())[1:-1]
        yield "]"
    else:
        yield to_json(value)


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
    if isinstance(value, np.ndarray):
        return _finite(value.tolist())
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
