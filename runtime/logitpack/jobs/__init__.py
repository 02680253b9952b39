"""Jobs on files: rows are read, scored a batch at a time, and written in the order they came.

To add a file format, give it an entry in `FORMATS`, and write the reader and the writer that the
entry names. Suffixes, `--format`, its help and the error messages all follow the table. A format
that pyarrow knows needs an entry here and a codec in `arrow.py`, whose writer must take every type
that Parquet can store.
"""

from dataclasses import dataclass
from pathlib import Path

# Larger batches share more prefixes, but take more memory and lose more work to a kill.
BATCH_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class Format:
    """Its functions are given as "module:function", so that `--help` need not import pyarrow."""

    suffixes: tuple[str, ...]
    reader: str  # It takes a `read.OpenFile`, and yields each `Row`.
    writer: str | None  # It takes a binary file and a `write.ScoredRows`.
    is_binary: bool = False  # Its reader gets bytes and may seek, and its output is not compressed.
    # A file that starts so has this format, whatever its name. So no text may start with it.
    magic: bytes | None = None
    is_table: bool = False  # Its cells cannot nest, so each field of a result becomes a column.
    is_arrow: bool = False  # It stores typed columns, and `arrow.py` reads and writes it.


def _csv(*suffixes: str) -> Format:
    return Format(
        suffixes=suffixes, reader="tables:read_csv", writer="write:write_csv", is_table=True
    )


def _arrow(*suffixes: str, magic: bytes | None = None) -> Format:
    return Format(
        suffixes=suffixes,
        reader="arrow:read_rows",
        writer="arrow:write_rows",
        is_binary=True,
        magic=magic,
        is_arrow=True,
    )


FORMATS = {
    "jsonl": Format(
        suffixes=(".jsonl", ".ndjson"), reader="read:read_json", writer="write:write_json_lines"
    ),
    "json": Format(suffixes=(".json",), reader="read:read_json", writer="write:write_json"),
    "csv": _csv(".csv"),
    "tsv": _csv(".tsv", ".tab"),
    "xlsx": Format(
        suffixes=(".xlsx", ".xlsm"),
        reader="tables:read_workbook",
        writer="write:write_workbook",
        is_binary=True,
        magic=b"PK\x03\x04",
        is_table=True,
    ),
    "parquet": _arrow(".parquet", ".pq", magic=b"PAR1\x15"),
    "arrow": _arrow(".arrow", ".feather", magic=b"ARROW1\0\0"),
    "arrows": _arrow(".arrows", magic=b"\xff\xff\xff\xff"),  # This is Arrow's stream format.
    "text": Format(suffixes=(".txt", ".text", ".md"), reader="read:read_text", writer=None),
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_FORMAT_OF_SUFFIX = {suffix: name for name, each in FORMATS.items() for suffix in each.suffixes}


def named_format(path: Path) -> tuple[str | None, str | None]:
    """The format and the compression that a file's suffixes name."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    inner = Path(path.stem) if compression else path
    return _FORMAT_OF_SUFFIX.get(inner.suffix.lower()), compression


def describe_output_suffixes() -> str:
    written = [each for each in FORMATS.values() if each.writer]
    text = ", ".join(each.suffixes[0] for each in written if not each.is_binary)
    binary = ", ".join(each.suffixes[0] for each in written if each.is_binary)
    return f"{text}, which may be compressed ({', '.join(COMPRESSIONS)}), or {binary}"
