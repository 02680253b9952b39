"""The flags for a job's inputs and outputs, declared once for the commands that work on files."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitpack.cli.options import Command, flag_group
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS, FORMATS, describe_output_suffixes

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Corpus

CHAT_FLAGS = ("chat_template_kwargs", "messages_column")
CHOICE_FLAGS = ("chosen_column", "rejected_column", "labels")
PAIR_FLAGS = ("query_column", "document_column")
_OPTIONAL_FLAGS = (*CHAT_FLAGS, *CHOICE_FLAGS, *PAIR_FLAGS, "region_columns", "image_column")
_CONTEXT_FLAGS = ("context_column", "continuation_column", "choices_column", "join")
# The help of each flag stands alone, since the manual sends its readers here for the details.
_HELP = {
    "inputs": "Files, folders or quoted patterns; - for standard input; or with --split, a data "
    "set on the hub. A row may hold up to 10,000,000 characters.",
    "context": "The column of contexts. By default 'context', or 'prompt' before two replies or "
    "a 'completion'.",
    "continuation": "The column that is scored after the context. By default 'continuation'.",
    "choices": "The column of lists of choices, by default 'choices'. Repeat the flag if each "
    "choice has a column; an empty cell before the last choice then gives null.",
    "text": "The column of whole texts. By default 'text'.",
    "messages": "The column of chats. By default 'messages', or ShareGPT's 'conversations'.",
    "chosen": "The column of preferred replies. By default 'chosen'.",
    "rejected": "The column of the other replies. By default 'rejected'.",
    "query": "For a cross-encoder: the column of each pair's first text. By default 'query' or "
    "'question', or else 'text', 'sentence1' or 'premise' beside its usual partner.",
    "document": "The column of each pair's second text, or of lists of them. By default 'document' "
    "or 'passage', or their plurals. Repeat the flag if each document has a column.",
    "labels": "Two or more choices for every row, such as yes,no. Write --labels=-1,1 if the "
    "first starts with a minus. By default they follow the first of 'context', 'prompt', "
    "'messages', 'text' and 'conversations' that a row has.",
    "join": "What goes between a context and what follows it: ' ' adds a space where there is "
    "none, and '' adds nothing. Other text becomes part of the context, and only white space at "
    "its end is scored. By default, rows whose words would run together are refused.",
    "template": "Options for the chat template, as a JSON object. A row's own take precedence.",
    "regions": "The columns that hold a sentence's parts, in order. Each gets one surprisal.",
    "image": "Embed images in place of text. The column holds paths from the file's folder.",
    "lines": "Take each line of plain text as a document. By default the whole file is one.",
    "format": f"The input's format: {', '.join(FORMATS)}. By default it is told from "
    "the suffix, or else from the start of the file.",
    "encoding": "The input's encoding, such as cp1252. By default UTF-8. A byte-order mark "
    "takes precedence.",
    "delimiter": r"The character between a table's cells, or \t for a tab. By default the header "
    "shows it: a comma, semicolon, tab or |. Commas in a table of one column are then text.",
    "quotes": "Whether quotes in a table enclose cells, or are text. By default they enclose "
    "cells, and a TSV file that leaves it in doubt is refused.",
    "sheet": "The workbook's sheet. By default the one visible sheet that has the columns.",
    "split": "The split of a data set on the hub or in a folder, such as test.",
    "subset": "With --split: the subset (config) of a data set on the hub.",
    "output": "Write the rows to this file, or to FOLDER/ with one output for each input. The "
    f"suffix names the format: {describe_output_suffixes()}. Any other gives JSON Lines.",
    "resume": "Start the job, or go on with OUT from where it stopped. The model, the rows and "
    "the flags that change scores must be the same.",
    "overwrite": "Replace outputs that exist, keeping their permissions and links. By default they "
    "are refused. In a folder, this job's outputs are emptied once the model has loaded.",
    "key": "The name of the column that each row gains. Rows must not have it already.",
    "batch": "The most rows that are scored and saved together. Prefixes are shared only within "
    "a batch, and a killed job loses at most two batches. A batch also ends at 4,000,000 "
    "characters, or sooner with --top-logprobs and in surprisal and compare.",
    "skip": "Give a bad row an 'error' and go on. By default it stops the job.",
    "ray": "Spread the input files over a running Ray cluster. It needs -o FOLDER/.",
    "workers": "With --ray: the number of copies of the model. By default as many as fit.",
}


def input_flag(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Input")


def output_flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="Output", **settings)


def _input(topic: str, metavar: str = "NAME") -> Any:
    return input_flag(_HELP[topic], metavar=metavar)


@dataclass(frozen=True)
class Files:
    """What the flags say of a job's inputs and outputs, and of where it runs."""

    corpus: "Corpus"
    output: str | None
    resume: bool
    overwrite: bool
    ray: bool
    workers: int | None
    task_options: dict[str, Any]  # Every kind of `Task` takes these keywords.


def file_flags(
    *optional: str, documents_only: bool = False, **defaults: Any
) -> Callable[[Command], Command]:
    """Give a command INPUT and the flags for files. It receives them as its `files` argument.

    It names the `_OPTIONAL_FLAGS` that it takes, and any `defaults` of its own. With
    `documents_only`, rows have no context.
    """
    left_out = {"documents_only", "has_pairs", *_OPTIONAL_FLAGS} - set(optional)
    if documents_only:
        left_out.update(_CONTEXT_FLAGS)
    parameters = inspect.signature(_files).parameters.values()
    flags = [
        each.replace(default=defaults.get(each.name, each.default))
        for each in parameters
        if each.name not in left_out
    ]
    has_pairs = set(PAIR_FLAGS) <= set(optional)
    build = functools.partial(_files, documents_only=documents_only, has_pairs=has_pairs)
    return flag_group("files", flags, build)


def _files(
    *,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help=_HELP["inputs"])],
    context_column: Annotated[list[str] | None, _input("context")] = None,
    continuation_column: Annotated[list[str] | None, _input("continuation")] = None,
    choices_column: Annotated[list[str] | None, _input("choices")] = None,
    text_column: Annotated[list[str] | None, _input("text")] = None,
    messages_column: Annotated[list[str] | None, _input("messages")] = None,
    chosen_column: Annotated[list[str] | None, _input("chosen")] = None,
    rejected_column: Annotated[list[str] | None, _input("rejected")] = None,
    query_column: Annotated[list[str] | None, _input("query")] = None,
    document_column: Annotated[list[str] | None, _input("document")] = None,
    labels: Annotated[str | None, _input("labels", "A,B,...")] = None,
    join: Annotated[str | None, _input("join", "TEXT")] = None,
    chat_template_kwargs: Annotated[str | None, _input("template", "JSON")] = None,
    region_columns: Annotated[str | None, _input("regions", "A,B,...")] = None,
    image_column: Annotated[str | None, _input("image")] = None,
    lines: Annotated[bool, input_flag(_HELP["lines"], "--lines")] = False,
    format: Annotated[str | None, _input("format")] = None,
    encoding: Annotated[str | None, _input("encoding")] = None,
    delimiter: Annotated[str | None, _input("delimiter", "CHAR")] = None,
    quotes: Annotated[bool | None, input_flag(_HELP["quotes"], "--quotes/--no-quotes")] = None,
    sheet: Annotated[str | None, _input("sheet")] = None,
    split: Annotated[str | None, _input("split")] = None,
    subset: Annotated[str | None, _input("subset")] = None,
    skip_invalid: Annotated[bool, input_flag(_HELP["skip"], "--skip-invalid")] = False,
    output: Annotated[
        str | None, output_flag(_HELP["output"], "--output", "-o", metavar="OUT")
    ] = None,
    output_key: Annotated[str, output_flag(_HELP["key"], metavar="NAME")] = "score",
    resume: Annotated[bool, output_flag(_HELP["resume"], "--resume")] = False,
    overwrite: Annotated[bool, output_flag(_HELP["overwrite"], "--overwrite")] = False,
    batch_rows: Annotated[int, typer.Option(help=_HELP["batch"], metavar="N", min=1)] = BATCH_ROWS,
    ray: Annotated[bool, typer.Option("--ray", help=_HELP["ray"])] = False,
    workers: Annotated[int | None, typer.Option(help=_HELP["workers"], metavar="N", min=1)] = None,
    documents_only: bool,
    has_pairs: bool,
) -> Files:
    from logitpack.jobs.corpus import Corpus
    from logitpack.jobs.pairs import PairColumns
    from logitpack.jobs.read import Dialect
    from logitpack.jobs.rows import Columns

    if workers and not ray:
        raise InputError("--workers is for Ray; pass --ray too, or --dp-degree on one machine")
    if image_column and text_column:
        raise InputError("pass --image-column or --text-column, not both; run once for each")
    chosen = _only("--chosen-column", chosen_column)
    rejected = _only("--rejected-column", rejected_column)
    columns = Columns(
        context=_only("--context-column", context_column),
        continuation=_only("--continuation-column", continuation_column),
        choices=tuple(choices_column or ()),
        text=image_column or _only("--text-column", text_column),
        messages=_only("--messages-column", messages_column),
        preference=(chosen or "chosen", rejected or "rejected") if chosen or rejected else (),
        regions=_listed("--region-columns", region_columns, at_least=1),
        labels=_listed("--labels", labels, at_least=2),
        documents_only=documents_only,
        images=bool(image_column),
        join=join,
        template_kwargs=chat_template_kwargs,
    )
    if has_pairs:
        query, documents = _only("--query-column", query_column), tuple(document_column or ())
        columns = PairColumns(**vars(columns), query=query, documents=documents)
    delimiter = "\t" if delimiter == r"\t" else delimiter
    dialect = Dialect(format, lines, encoding or "utf-8", delimiter, quotes, sheet)
    corpus = Corpus(inputs, columns, dialect, split, subset)
    task_options = {"key": output_key, "skip_invalid": skip_invalid, "batch_rows": batch_rows}
    return Files(corpus, output, resume, overwrite, ray, workers, task_options)


def _only(flag: str, names: list[str] | None) -> str | None:
    """Whoever repeats one of these flags may mean the last column or all of them."""
    if not names:
        return None
    if len(set(names)) > 1:
        raise InputError(
            f"{flag} takes one column, and was given {', '.join(map(repr, names))}; run once for "
            "each, or to score them as the choices of one row, repeat --choices-column"
        )
    return names[0]


def _listed(flag: str, given: str | None, at_least: int) -> tuple[str, ...]:
    """Spaces around the commas are dropped, unless every name starts with one."""
    if given is None:
        return ()
    names = given.split(",")
    if not all(name.startswith(" ") for name in names):
        names = [name.strip() for name in names]
    if len(names) < at_least or len(set(names)) < len(names) or not all(map(str.strip, names)):
        raise InputError(
            f"{flag} takes {at_least} or more different names with commas between, not {given!r}"
        )
    return tuple(names)
