"""Finds the files that a job's inputs name, and reads each in the format that it proves to have."""

import glob
import hashlib
import json
import logging
import os
import pkgutil
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from logitpack.errors import InputError, import_extra
from logitpack.jobs import FORMATS, named_format, read, tables
from logitpack.jobs.read import Dialect, OpenFile
from logitpack.jobs.rows import LIKELY_CONTEXTS, Columns, Example, Row
from logitpack.text.cells import shorten

RECORDS = ".logitpack"  # This folder, inside a folder of outputs, holds the job's records.
_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements|(check|md5|sha\d+)sums?)"
    r"(([-_.][\w-]+)?\.(md|txt|rst|cff)|-\w+)?|dataset_(infos?|dict)\.json|(\.|~\$|_).*"
    r"|.*\.(resume|resume\.rows|partial|crc|py|ipynb|sh|ya?ml|png|jpe?g|pdf)",
    re.IGNORECASE,
)
_LIKELY_SIDE_FILE = re.compile(r"(metadata|manifest|config|croissant|stats|index)\.json")
_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')
_NO_ROWS = re.compile(r"\s*(\[\s*)?\]?\s*$")

logger = logging.getLogger("logitpack")


class Source:
    """The examples in a file, or on standard input if the path is `-`."""

    def __init__(self, path: Path, columns: Columns, dialect: Dialect) -> None:
        self.path = None if str(path) == "-" else path.absolute()
        self.name = str(path) if self.path else "standard input"
        self.relative = Path(self.name)  # This is its place in the corpus, and among the outputs.
        self.columns, self.dialect = columns, dialect
        self.is_repeatable = self.path is not None and path.is_file()
        self.folder = path.absolute().parent if self.is_repeatable else Path()
        self.format: str | None = None  # It is known once the file has been opened.
        self.schema: pa.Schema | None = None
        self.header: list[str] = []
        self.copy: IO[bytes] | None = None  # A pipe is copied if its reader must seek.
        self._notes: set[str] = set()
        if self.path is not None and not path.exists():
            hint = "" if path.suffix else "; for a data set on the hub, add --split"
            raise InputError(f"{path}: there is no such file{hint}")
        self.status: os.stat_result | None = None
        with suppress(OSError):  # Standard input may be a file that was redirected.
            self.status = path.stat() if self.path else os.fstat(sys.stdin.fileno())

    def examples(self) -> Iterator[Example]:
        """Every row from the start. A fault that leaves the later rows in doubt is raised."""
        without_context = None
        with self.opened() as (head, stream):
            format = str(self.format)
            if self.dialect.lines and format != "text":
                raise InputError(
                    f"--lines is for plain text; add --format text to read {format} so"
                )
            file = OpenFile(format, stream, head, self.columns, self.dialect, self._note)
            for row in pkgutil.resolve_name(f"logitpack.jobs.{FORMATS[format].reader}")(file):
                example = self.columns.parse(row)
                if example.kind == "choices" and not self.columns.has_context(row.fields):
                    self._refuse_unnamed_context(row)
                    without_context = without_context or row.place
                    self._note(
                        f"{without_context}: scoring choices with no context; "
                        "pass --context-column if a column holds one"
                    )
                yield replace(example, fields=row.values) if row.values else example
            self.header, self.schema = file.header, file.schema

    @contextmanager
    def opened(self, seekable: bool = True) -> Iterator[tuple[str, Any]]:
        """The first characters and all of the text, or for a binary format its bytes."""
        try:
            with ExitStack() as stack:
                yield ("", self.copy) if self.copy else self._open(stack, seekable)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        except UnicodeError as error:
            raise InputError(f"{self.name}: {error}; pass another --encoding") from error

    def _open(self, stack: ExitStack, seekable: bool) -> tuple[str, Any]:
        file: Any = stack.enter_context(self.path.open("rb")) if self.path else sys.stdin.buffer
        if not self.path and hasattr(file, "raw"):
            file = file.raw  # A thread that waits on the buffer would hold its lock at exit.
            os.set_blocking(file.fileno(), True)
        start, content = read.unpack(file)
        stated = self.dialect.format or named_format(Path(self.name))[0]
        found = (
            name for name, each in FORMATS.items() if each.magic and start.startswith(each.magic)
        )
        format = next(found, stated)
        if format is None or not FORMATS[format].is_binary:
            head, text = read.decode(content, self.dialect.encoding)
            self.format = self._choose_format(head, stated)
            if self.format in ("json", "jsonl"):
                self.format = "json" if head.lstrip().startswith("[") else "jsonl"
            return head, text
        self.format = format
        if not seekable:
            return "", content
        # A file that starts as its content does is not compressed, so it needs no copy.
        if self.is_repeatable and os.pread(file.fileno(), 8, 0) == start[:8]:
            file.seek(0)
            return "", file
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(content, copy)
        copy.seek(0)
        if not self.is_repeatable:
            self.copy = copy
            stack.pop_all()
        return "", copy

    def _choose_format(self, head: str, stated: str | None) -> str:
        """The format of a text. Its start decides if its name says nothing, or says plain text."""
        if self.dialect.format or self.dialect.lines or stated not in (None, "text"):
            return stated or "text"
        if self.dialect.delimiter:
            return "csv"
        header = tables.find_header(head, self.columns, quotes=self.dialect.quotes is not False)
        if header is not None and header.may_be_prose:
            if stated is None and not self.columns.are_named and not _JSON_ROWS.match(head):
                self._note(f"line {header.line} could be a header; pass --format csv if it is one")
            header = None
        if stated == "text":
            # Excel gives tab-separated tables this suffix.
            if header and header.delimiter == "\t":
                self._note("reading it as a table; pass --format text if it is a document")
                return "tsv"
            if header and self.columns.are_named:  # Only a table has columns to name.
                return "csv"
            # A Markdown document may well show a table.
            if ".md" not in Path(self.name.lower()).suffixes and (header or _JSON_ROWS.match(head)):
                likely = "json" if _JSON_ROWS.match(head) else "csv"
                raise InputError(
                    f"it is named as a document, but seems to hold rows; pass --format {likely} "
                    "to score each row, or --format text to score it as one document"
                )
            return "text"
        if _JSON_ROWS.match(head) or _NO_ROWS.match(head):
            return "json"
        if self.columns.are_named:  # Only a table has columns to name.
            return "csv"
        if header is None and (cells := tables.first_cells(head)) and not self.columns.match(cells):
            raise InputError(
                f"it seems to be a table: {self.columns.lacking(cells)}, "
                "or pass --format text to score it as one document"
            )
        format = "csv" if header else "text"
        self._note(f"reading it as {format}; pass --format if it is something else")
        return format

    def _refuse_unnamed_context(self, row: Row) -> None:
        """Only a flag that names the default column says that the choices have no context."""
        if self.columns.choices in ((), ("choices",)):
            return
        others = (name for name in row.fields if name not in self.columns.choices)
        if likely := [name for name in others if name.strip().lower() in LIKELY_CONTEXTS]:
            raise InputError(
                f"{row.place}: {likely[0]!r} may be the context of the choices; pass "
                f"--context-column {likely[0]!r} if it is, or rename that column to score the "
                "choices with no context"
            )

    def _note(self, note: str) -> None:
        if note not in self._notes:  # A file is read more than once.
            self._notes.add(note)
            logger.info("%s: %s", self.name, note)


@dataclass(frozen=True)
class Corpus:
    """The files, folders, patterns and data sets that the user named, and how to read them."""

    names: Sequence[str]
    columns: Columns
    dialect: Dialect
    split: str | None = None
    subset: str | None = None

    def sources(self, is_output: Callable[[Path], bool] = lambda _: False) -> list[Source]:
        """In the order named, and within each name by path. `is_output` finds the job's own."""
        roots: dict[Path, Path] = {}
        left_out: list[Path] = []
        for name in self.names:
            root, files = self._expand(name, left_out)
            if not files:
                which = f" of the split {self.split!r}" if self.split else ""
                raise InputError(f"{name} holds no data files{which}; check it, or name the files")
            roots |= {file: root for file in files if file not in roots}
        # One file may have been named in two ways. A shell's pattern names side files and outputs.
        files = list({file.parent.resolve() / file.name: file for file in roots}.values())
        has_rows = any(_holds_rows(file) and not _is_side_file(file) for file in files)
        kept = [f for f in files if not is_output(f) and not (has_rows and _is_side_file(f))]
        kept = kept or files
        left_out += set(files) - set(kept)
        if shown := sorted({str(file) for file in left_out if not file.name.startswith(".")}):
            logger.info("not reading %s", shorten(", ".join(shown), 300))
        base = os.path.commonpath([os.path.abspath(roots[file]) for file in kept])
        sources = [Source(file, self.columns, self.dialect) for file in kept]
        for source in sources:
            if source.path is not None:
                source.relative = Path(os.path.relpath(source.path, base))
        return sources

    def _expand(self, name: str, left_out: list[Path]) -> tuple[Path, list[Path]]:
        """The data files behind a name, and the folder that their outputs' names start from."""
        root = Path(name)
        if self.split is not None and not root.exists():
            files = _download(name, self.subset, self.split)
            return files[0].parent, files
        if self.subset is not None:
            raise InputError("--subset is for a data set on the hub, with --split")
        if self.split is not None and (root / self.split).is_dir():
            return replace(self, split=None)._expand(str(root / self.split), left_out)
        if root.is_dir():
            matches = [root]
        elif not root.exists() and glob.escape(name) != name:
            matches = list(map(Path, glob.glob(name, recursive=True)))
            root = next(each for each in root.parents if glob.escape(str(each)) == str(each))
        elif self.split is None:
            return root.parent, [root]
        else:
            raise InputError(f"{name} is one file; leave out --split")
        files = [file for each in matches for file in _walk(each, set())]
        data = [file for file in files if not _is_side_file(file, root)]
        data = [file for file in data if not records_of(file)] or data
        # Files of rows are the data. Only where there are none, documents are, or else any file.
        wants_text = self.dialect.lines or self.dialect.format == "text"
        rows = [] if wants_text else list(filter(_holds_rows, data))
        data = rows or [file for file in data if named_format(file)[0] == "text"] or data
        left_out += set(files) - set(data)
        if self.split is not None:
            named = re.compile(rf"(^|[-._/]){re.escape(self.split)}[-./]")
            data = [file for file in data if named.search(str(file.relative_to(root)))]
        return root, sorted(data, key=_natural_order)


def records_of(file: Path) -> list[Path]:
    """The records of the jobs whose output `file` is."""
    file = Path(os.path.abspath(file))
    stems = [file, *(folder / RECORDS / file.relative_to(folder) for folder in file.parents)]
    return [Path(f"{stem}.resume") for stem in stems if os.path.exists(f"{stem}.resume")]


def _holds_rows(path: Path) -> bool:
    return named_format(path)[0] not in (None, "text")


def _is_side_file(path: Path, root: Path | None = None) -> bool:
    """Whether it is no data, as a README is. `root` is the folder in which it was found, if any."""
    if path.name == "state.json" or (path.name.startswith("cache-") and path.suffix == ".arrow"):
        return (path.parent / "dataset_info.json").exists()
    folders = path.relative_to(root).parts[:-1] if root else ()
    is_likely = root and _LIKELY_SIDE_FILE.fullmatch(path.name)
    return bool(is_likely or _SIDE_FILE.fullmatch(path.name) or any(f[0] == "_" for f in folders))


def _natural_order(path: Path) -> tuple[list[Any], str]:
    """It puts shard-2 before shard-10."""
    pieces = [re.split("([0-9]+)", part) for part in path.parts]
    return [[int(p) if at % 2 else p for at, p in enumerate(each)] for each in pieces], str(path)


def _walk(path: Path, above: set[Path]) -> Iterator[Path]:
    """Hidden folders are left out, and links are followed."""
    if not path.is_dir():
        yield path
    elif path.name == "_delta_log":
        raise InputError(f"{path.parent} is a Delta table, with old rows too; export it as Parquet")
    elif saved := _saved_files(path):
        yield from saved
    elif path.resolve() not in above:
        for each in path.iterdir():
            if not (each.name.startswith(".") and each.is_dir()):
                yield from _walk(each, above | {path.resolve()})


def _download(name: str, subset: str | None, split: str) -> list[Path]:
    """The Arrow files that `datasets` makes of one split. It fetches no other split."""
    datasets = import_extra("datasets", "datasets", "Reading a data set from the hub")
    try:
        files = datasets.load_dataset_builder(name, subset).config.data_files
        if files and split not in files:
            raise ValueError(f"its splits are {', '.join(map(str, files))}")
        only = {"data_files": {split: files[split]}} if files else {}
        dataset = datasets.load_dataset(
            name, subset, split=split, verification_mode="no_checks", **only
        )
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(
            f"{name} is not a file, and its split {split!r} did not load from the hub "
            f"({cause:.400}); check the name, --subset and --split"
        ) from error
    return [Path(each["filename"]) for each in dataset.cache_files]


def _saved_files(folder: Path) -> list[Path]:
    """The data files of a folder that `datasets` saved. It may have cached others there since."""
    if not (folder / "dataset_info.json").exists() or not (folder / "state.json").exists():
        return []
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(each["filename"]).name for each in listed]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / 'state.json'} is damaged; save the data set again") from None


def save_dataset_info(source: Path, target: Path, settings: Any, has_splits: bool) -> None:
    """Let `load_from_disk` open `target`, if it holds the outputs of a folder that was saved."""
    saved = _saved_files(source)
    if not saved or not all((target / each.name).exists() for each in saved):
        return
    state = json.loads((source / "state.json").read_bytes())
    info = json.loads((source / "dataset_info.json").read_bytes())
    # The features come from the files, and `datasets` caches results under the fingerprint.
    fingerprint = hashlib.sha256(repr((state, settings)).encode()).hexdigest()[:16]
    state |= {"_fingerprint": fingerprint, "_format_columns": None}
    (target / "state.json").write_text(json.dumps(state))
    (target / "dataset_info.json").write_text(json.dumps(info | {"features": None}))
    if has_splits and (splits := source.parent / "dataset_dict.json").exists():
        shutil.copyfile(splits, target.parent / splits.name)
