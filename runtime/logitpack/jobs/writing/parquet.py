"""Parquet output. Half a Parquet file is unreadable, so it is made at the end from JSON Lines."""

import json
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from logitpack.jobs.reading.parquet import read_batches
from logitpack.jobs.rows import Fields
from logitpack.jobs.writing.jsonl import to_json

_CHUNK_BYTES = 1 << 22  # of JSON, which is parsed into Python objects
_GROUP_BYTES = 1 << 24  # of Arrow data in a row group
_MISFIT = (pa.ArrowException, OverflowError, UnicodeError)


def write_parquet(target: IO[bytes], rows: Path, score: pa.Field, original: Path | None) -> None:
    """If the input was Parquet too, `original` gives the other columns in their own types."""
    if original is None:
        types = _infer_types(rows, score.name)
        mixed = {name for name in types if types[name] is None}
        schema = pa.schema(types | dict.fromkeys(mixed, pa.string())).append(score)
        batches = _from_json(rows, schema, mixed)
    else:
        with original.open("rb") as file:
            schema = pq.read_schema(file).append(score)
        batches = _beside_original(rows, schema, original)
    with pq.ParquetWriter(target, schema) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            size += batch.nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _beside_original(rows: Path, schema: pa.Schema, original: Path) -> Iterator[pa.RecordBatch]:
    score = schema[-1]
    with rows.open("rb") as lines:
        for batch in read_batches(original):
            scores = [json.loads(line)[score.name] for line in islice(lines, len(batch))]
            yield pa.record_batch([*batch.columns, pa.array(scores, score.type)], schema=schema)


def _from_json(rows: Path, schema: pa.Schema, mixed: set[str]) -> Iterator[pa.RecordBatch]:
    for chunk in _chunks(rows):
        columns = []
        for field in schema:
            values = _column(chunk, field.name)
            if field.name in mixed:
                values = [_as_json(value) for value in values]
            columns.append(pa.array(values, field.type))
        yield pa.record_batch(columns, schema=schema)


def _as_json(value: Any) -> bytes | None:
    return None if value is None else to_json(value).encode(errors="backslashreplace")


def _infer_types(rows: Path, score_key: str) -> dict[str, pa.DataType | None]:
    """The type that holds every value of each column, or None where no type does."""
    seen: dict[str, set[pa.DataType | None]] = {}
    for chunk in _chunks(rows):
        for name in dict.fromkeys(name for row in chunk for name in row if name != score_key):
            seen.setdefault(name, set()).add(_type_of(_column(chunk, name)))
    types = {name: _unify(found) for name, found in seen.items()}
    # Widening can still fail, as for 2**60 among floats.
    widened = [name for name, found in seen.items() if len(found) > 1]
    for chunk in _chunks(rows) if widened else ():
        for name in widened:
            if types[name] is not None:
                types[name] = _type_of(_column(chunk, name), types[name])
    for name in types:
        if types[name] is None:
            message = f"no Parquet type holds every value of {name!r}; storing them as JSON text"
            warnings.warn(message, stacklevel=1)
    return types


def _type_of(values: list[Any], type: pa.DataType | None = None) -> pa.DataType | None:
    try:
        array = pa.array(values, type)
    except _MISFIT:
        return None
    return array.type if _is_unchanged(values, array.to_pylist()) else None


def _is_unchanged(given: Any, stored: Any) -> bool:
    """Arrow converts some values without a word, such as true among floats to 1.0."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_is_unchanged(each, stored.get(key)) for key, each in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return all(map(_is_unchanged, given, stored))
    return given == stored and isinstance(given, bool) == isinstance(stored, bool)


def _unify(types: set[pa.DataType | None]) -> pa.DataType | None:
    if any(type is None for type in types):
        return None
    schemas = [pa.schema({"column": type}) for type in sorted(types, key=str)]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        pq.ParquetWriter(pa.MockOutputStream(), schema).close()  # it refuses, say, empty objects
    except _MISFIT:
        return None
    return schema[0].type


def _chunks(rows: Path) -> Iterator[list[Fields]]:
    with rows.open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            yield [json.loads(line) for line in lines]


def _column(chunk: list[Fields], name: str) -> list[Any]:
    return [row.get(name) for row in chunk]
