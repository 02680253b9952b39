"""Reads and writes the formats that store typed columns: Parquet, and Arrow's file and stream."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from logitpack.errors import InputError
from logitpack.jobs.read import OpenFile, chunks_of
from logitpack.jobs.rows import MAX_SKIPPED_SIZE, TOO_LARGE, Fields, Row
from logitpack.jobs.write import ScoredRows, to_json

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256
_CHUNK_BYTES = 1 << 22  # This much JSON is parsed into Python objects at a time.
_GROUP_BYTES = 1 << 24  # This much Arrow data makes a row group.
_MISFIT = (pa.ArrowException, OverflowError, UnicodeError)


def _parquet_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        rows = _rows_that_fit(group.num_rows, max(group.total_byte_size, values))
        yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)


def _file_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    _require_ending(file, b"ARROW1")
    reader = pa.ipc.open_file(file)
    for index in range(reader.num_record_batches):
        yield from _slices(reader.get_batch(index))


def _stream_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    size = _require_ending(file, b"\xff\xff\xff\xff\0\0\0\0")
    while file.tell() < size:  # Streams that were joined follow each other.
        for batch in pa.ipc.open_stream(file):
            yield from _slices(batch)


class _Codec(NamedTuple):
    """How pyarrow reads and writes one format."""

    title: str
    batches: Callable[[IO[bytes]], Iterator[pa.RecordBatch]]  # Each holds only a few rows.
    schema: Callable[[IO[bytes]], pa.Schema]
    writer: Callable[[IO[bytes], pa.Schema], Any]  # It is a context manager with `write_table`.
    # These bytes stand where two files were joined with `cat`, which a reader would take for one
    # of them. It is None only if `batches` reads on through joined files.
    seam: bytes | None


_CODECS = {
    "parquet": _Codec(
        "Parquet", _parquet_batches, pq.read_schema, pq.ParquetWriter, seam=b"PAR1PAR1\x15"
    ),
    "arrow": _Codec(
        "Arrow",
        _file_batches,
        lambda file: pa.ipc.open_file(file).schema,
        pa.ipc.new_file,
        seam=b"ARROW1ARROW1\0\0",
    ),
    "arrows": _Codec(
        "Arrow",
        _stream_batches,
        lambda file: pa.ipc.open_stream(file).schema,
        pa.ipc.new_stream,
        seam=None,
    ),
}


def read_batches(file: IO[bytes], format: str) -> Iterator[pa.RecordBatch]:
    """A few rows at a time, however many the file stores together."""
    file.seek(0)
    return _CODECS[format].batches(file)


def _require_ending(file: IO[bytes], ending: bytes) -> int:
    """Return the file's size, and leave it at its start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(ending), 0))
    if file.read() != ending:
        raise OSError("it has no end marker")
    file.seek(0)
    return size


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    batch.validate(full=True)
    rows = _rows_that_fit(len(batch), batch.nbytes)
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _rows_that_fit(rows: int, size: int) -> int:
    if size > MAX_SKIPPED_SIZE * max(rows, 1):
        raise InputError(f"{TOO_LARGE}, and too large to skip; remove it")
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS)


def read_rows(file: OpenFile) -> Iterator[Row]:
    codec, number = _CODECS[file.format], 0
    if codec.seam and _contains(file.stream, codec.seam):  # Only the last footer would be read.
        raise InputError(f"it is several {codec.title} files joined; give them as separate inputs")
    try:
        for batch in read_batches(file.stream, file.format):
            if batch.nbytes > MAX_SKIPPED_SIZE:  # Refuse a huge row before it is Python objects.
                for index in range(len(batch)):
                    _rows_that_fit(1, batch.slice(index, 1).nbytes)
            for fields in to_fields(batch):
                number += 1
                yield Row(f"row {number}", fields, origin="arrow")
        file.stream.seek(0)
        file.schema = codec.schema(file.stream)
    except (InputError, pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())
        if not isinstance(error, InputError):
            reason = f"the {codec.title} file is damaged or cut short ({reason})"
        raise InputError(f"after row {number}: {reason}" if number else reason) from error


def _contains(file: IO[bytes], wanted: bytes) -> bool:
    tail = b""
    file.seek(0)
    for chunk in chunks_of(file):
        tail = tail[-len(wanted) :] + chunk
        if wanted in tail:
            return True
    return False


def to_fields(batch: pa.RecordBatch | pa.Table) -> list[Fields]:
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise InputError(f"two columns are called {max(names, key=names.count)!r}; rename one")
    # Python's times have no nanoseconds, so Arrow spells them.
    columns = [
        column.cast(pa.string()) if pa.types.is_temporal(column.type) else column
        for column in batch.columns
    ]
    values = zip(*(column.to_pylist() for column in columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in values]


def write_rows(target: IO[bytes], rows: ScoredRows) -> None:
    """The rows' own columns keep their types, if the inputs had types that agree."""
    if (schema := _common_schema(rows.schemas, rows.format)) is not None:
        try:
            _write(target, rows.format, schema.append(rows.result), _beside_original(rows, schema))
            return
        except pa.ArrowInvalid:  # The common type does not hold some value, such as 2**60.
            target.seek(0)
            target.truncate(0)
    types = _infer_types(rows.lines, rows.result.name)
    mixed = {name for name in types if types[name] is None}
    schema = pa.schema(types | dict.fromkeys(mixed, pa.string())).append(rows.result)
    _write(target, rows.format, schema, _from_json(rows.lines, schema, mixed))


def _write(target: IO[bytes], format: str, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with _CODECS[format].writer(target, schema) as writer:
        group, size = [], 0
        for table in tables:
            group.append(table)
            size += table.nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _common_schema(schemas: list[pa.Schema], format: str) -> pa.Schema | None:
    """None if no schema holds the rows of all."""
    if not schemas:
        return None
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        return None
    if any(each.names != schema.names for each in schemas):
        schema = pa.schema([each.with_nullable(True) for each in schema], schema.metadata)
    if format != "arrow":
        return schema
    # An Arrow file has one dictionary for a column, and each batch that is read may have its own.
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type):
            schema = schema.set(index, field.with_type(field.type.value_type))
    return schema


def _beside_original(rows: ScoredRows, schema: pa.Schema) -> Iterator[pa.Table]:
    result = rows.result
    for batch in rows.batches():
        own = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = [own[f.name] if f.name in own else pa.nulls(len(batch), f.type) for f in schema]
        results = [json.loads(line)[result.name] for line in islice(rows.lines, len(batch))]
        yield pa.table([*columns, pa.array(results, result.type)], schema=schema.append(result))


def _from_json(lines: IO[bytes], schema: pa.Schema, mixed: set[str]) -> Iterator[pa.Table]:
    for chunk in _chunks(lines):
        columns = []
        for field in schema:
            values = _column(chunk, field.name)
            if field.name in mixed:
                values = [_as_json(value) for value in values]
            columns.append(pa.array(values, field.type))
        yield pa.table(columns, schema=schema)


def _as_json(value: Any) -> bytes | None:
    return None if value is None else to_json(value).encode(errors="backslashreplace")


def _infer_types(lines: IO[bytes], result_key: str) -> dict[str, pa.DataType | None]:
    """The type that holds every value of each column, or None where no type does."""
    seen: dict[str, set[pa.DataType | None]] = {}
    for chunk in _chunks(lines):
        for name in dict.fromkeys(name for row in chunk for name in row if name != result_key):
            seen.setdefault(name, set()).add(_type_of(_column(chunk, name)))
    types = {name: _unify(found) for name, found in seen.items()}
    # Widening can still fail, as for 2**60 among floats.
    widened = [name for name, found in seen.items() if len(found) > 1]
    for chunk in _chunks(lines) if widened else ():
        for name in widened:
            if types[name] is not None:
                types[name] = _type_of(_column(chunk, name), types[name])
    for name in types:
        if types[name] is None:
            message = f"no Arrow type holds every value of {name!r}; storing them as JSON text"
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
        pq.ParquetWriter(pa.MockOutputStream(), schema).close()  # It refuses empty objects.
    except _MISFIT:
        return None
    return schema[0].type


def _chunks(lines: IO[bytes]) -> Iterator[list[Fields]]:
    lines.seek(0)
    while chunk := lines.readlines(_CHUNK_BYTES):
        yield [json.loads(line) for line in chunk]


def _column(chunk: list[Fields], name: str) -> list[Any]:
    return [row.get(name) for row in chunk]
