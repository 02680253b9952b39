"""Parquet, a few rows at a time however large its row groups are."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from logitpack.errors import InputError
from logitpack.jobs.rows import Fields, Row

_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as stream:
        file = pq.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            fitting = group.num_rows * _BATCH_BYTES // max(group.total_byte_size, 1)
            rows = min(max(fitting, 1), _BATCH_ROWS)
            yield from file.iter_batches(rows, row_groups=[index], use_threads=False)


def read_parquet(path: Path) -> Iterator[Row]:
    number = 0
    try:
        for batch in read_batches(path):
            for fields in to_fields(batch):
                number += 1
                yield Row(f"row {number}", fields, is_arrow=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        where = f"after row {number}: " if number else ""
        reason = " ".join(str(error).split())
        raise InputError(f"{where}the Parquet file is damaged or cut short ({reason})") from error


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
