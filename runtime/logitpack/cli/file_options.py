"""The input file and the flags that describe it, declared once for the commands that read one."""

import functools
import inspect
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitpack.cli.options import Command

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

logger = logging.getLogger("logitpack")


def _flag(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Input")


def _column(description: str) -> Any:
    return _flag(description, metavar="NAME")


SkipInvalid = Annotated[bool, _flag("Report bad rows and go on.", "--skip-invalid")]
BosPerWindow = Annotated[
    bool, typer.Option("--bos-per-window", help="Start each window of a long text with a BOS.")
]


def _source(
    *,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="JSON Lines, JSON, CSV, TSV, Parquet or text; - for standard input.",
        ),
    ],
    context_column: Annotated[list[str] | None, _column("The contexts, if not 'context'.")] = None,
    continuation_column: Annotated[
        list[str] | None, _column("What is scored after the context, if not 'continuation'.")
    ] = None,
    choices_column: Annotated[
        list[str] | None, _column("Lists of choices, if not 'choices'; or repeat it per choice.")
    ] = None,
    text_column: Annotated[list[str] | None, _column("Whole documents, if not 'text'.")] = None,
    lines: Annotated[bool, _flag("Take each line of plain text as a document.", "--lines")] = False,
    format: Annotated[
        str | None, _flag("jsonl, json, csv, tsv, parquet or text.", metavar="NAME")
    ] = None,
    encoding: Annotated[str | None, _flag("If not UTF-8 or UTF-16.", metavar="NAME")] = None,
    delimiter: Annotated[str | None, _flag("What separates cells.", metavar="CHAR")] = None,
    no_quotes: Annotated[bool, _flag("Take quotes in a table as text.", "--no-quotes")] = False,
) -> "Source":
    from logitpack.jobs.reading.source import Dialect, Source
    from logitpack.jobs.rows import Columns

    columns = Columns(
        _last("--context-column", context_column),
        _last("--continuation-column", continuation_column),
        tuple(choices_column or ()),
        _last("--text-column", text_column),
    )
    delimiter = "\t" if delimiter == r"\t" else delimiter
    return Source(file, columns, Dialect(format, lines, encoding, delimiter, not no_quotes))


def _last(flag: str, names: list[str] | None) -> str | None:
    """The last value wins, as with any flag. But whoever repeats one of these may expect both."""
    if not names:
        return None
    if len(set(names)) > 1:
        logger.warning(
            f"warning: {flag} takes one column, so only {names[-1]!r} is used; "
            "to score several columns, run once for each, or repeat --choices-column"
        )
    return names[-1]


def file_flags(command: Command) -> Command:
    """Give a command the FILE argument and its flags. It receives them as its `source` argument."""
    flags = inspect.signature(_source).parameters

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        with _source(**{name: arguments.pop(name) for name in flags}) as source:
            command(**arguments, source=source)

    own = dict(inspect.signature(command).parameters)
    del own["source"]
    parameters = [*own.values(), *flags.values()]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
