"""The commands that work on files: `score`, `perplexity`, `surprisal`, `embed` and `compare`."""

import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitpack.arguments import one_of
from logitpack.cli.display import labelled_differences, labelled_totals, print_figures
from logitpack.cli.file_flags import (
    BatchRows,
    BosPerWindow,
    Files,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
    run_job,
)
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS

if TYPE_CHECKING:
    from logitpack.jobs.rows import Columns


# `logitpack score`: each row of a corpus, with its score added.


app = typer.Typer()


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "chosen_column", "rejected_column", "labels")
def score(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    table: Annotated[bool, output_flag("Print a table in place of JSON Lines.", "--table")] = False,
    output_key: OutputKey = "score",
    tokens: Annotated[
        bool, output_flag("Add each token and its log-probability.", "--tokens")
    ] = False,
    top_logprobs: Annotated[
        int, output_flag("Add the K likeliest tokens at each position.", metavar="K", min=0)
    ] = 0,
    entropy: Annotated[bool, output_flag("Add the entropy at each position.", "--entropy")] = False,
    add_eos: Annotated[
        bool | None,
        typer.Option(
            help="Score an EOS after each reply of text. By default only pairs of replies do."
        ),
    ] = None,
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Score each row of a corpus: a continuation, choices, a pair of replies, a chat or a text."""
    from logitpack.cli.pages import print_scores
    from logitpack.jobs.tasks import Choosing, Scoring

    task = Scoring(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        tokens=tokens,
        top_logprobs=top_logprobs,
        entropy=entropy,
        bos_per_window=bos_per_window,
        add_eos=add_eos,
    )
    if labels := files.corpus.columns.labels:
        task = Choosing(**vars(task), labels=labels, join=files.corpus.columns.join)
    if not table:
        run_job(task, files, [(name, load_options)])
        return
    if files.output not in (None, "-") or task.is_per_token:
        raise InputError("--table prints a line per text; leave out -o and the per-token flags")
    with files.job(task, streams="") as job:
        files.run(job, [(name, load_options)], show=print_scores)


# `logitpack perplexity`: the totals of a corpus, each with its definition.


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column")
def perplexity(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    as_json: Annotated[bool, output_flag("Print one JSON object.", "--json")] = False,
    html: Annotated[
        Path | None,
        output_flag("Write a page with each token shaded by its surprisal.", metavar="PAGE"),
    ] = None,
    output_key: OutputKey = "score",
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the token, word and byte perplexity of all the text in a corpus."""
    from logitpack.cli.pages import Page
    from logitpack.jobs.tasks import Perplexity
    from logitpack.jobs.totals import Totals

    if html and files.resume:
        raise InputError("--html shows the first tokens of this run; leave out --html or --resume")
    task = Perplexity(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        bos_per_window=bos_per_window,
    )
    totals, page = Totals(), Page()
    with files.job(task, streams="", page=html) as job:
        summary = files.run(job, [(name, load_options)], page.add if html else None, totals.add)
    if not totals.tokens:
        raise InputError(f"{job.name} has no text to score{job.first_fault}")
    figures = totals.figures(window=summary.infos[0]["max_length"])
    lines = labelled_totals(figures)
    if as_json:
        print(json.dumps(figures))
    else:
        print_figures(lines)
    if html is not None:
        files.save_page(html, job, page.render(f"{Path(job.name).name}, scored by {name}", lines))


# `logitpack surprisal`: a tidy table with a line for each word or region.


def _input_flag(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Input")


@app.command()
@load_flags()
@file_flags("region_columns", documents_only=True)
def surprisal(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    word_column: Annotated[
        str | None, _input_flag("The words, if each row is one word.", "NAME")
    ] = None,
    group_columns: Annotated[
        str | None, _input_flag("With --word-column: the columns that name a text.", "A,B,...")
    ] = None,
    output_key: OutputKey = "surprisal",
    bits: Annotated[bool, output_flag("Give bits in place of nats.", "--bits")] = False,
    bow_correction: Annotated[
        bool, typer.Option("--bow-correction", help="Charge the end of each word to that word.")
    ] = False,
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the surprisal of each word, or of each of your own regions, as a tidy CSV table."""
    from logitpack.jobs.surprisal import Surprisals, WordSurprisals

    columns = _columns(files.corpus.columns, word_column, group_columns)
    files = replace(files, corpus=replace(files.corpus, columns=columns))
    task = (Surprisals if word_column is None else WordSurprisals)(
        columns=columns,
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        bits=bits,
        bow_correction=bow_correction,
    )
    run_job(task, files, [(name, load_options)], streams="csv")


def _columns(given: "Columns", word_column: str | None, group_columns: str | None) -> "Columns":
    from logitpack.jobs.surprisal import SentenceColumns, WordColumns

    if word_column is None:
        if group_columns is not None:
            raise InputError("--group-columns is for rows that are words; pass --word-column too")
        return SentenceColumns(**vars(given))
    if given.are_named:
        raise InputError("pass only one of --word-column, --text-column and --region-columns")
    groups = [] if group_columns is None else group_columns.split(",")
    names = tuple(name.strip() for name in (word_column, *groups))
    if not all(names) or len(set(map(str.casefold, names))) < len(names):
        raise InputError(
            f"--word-column and --group-columns take different column names, not {names}"
        )
    return WordColumns(regions=names, documents_only=True)


# `logitpack embed`: each row of a corpus, with its vector added.


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "image_column", documents_only=True)
def embed(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    output_key: OutputKey = "embedding",
    pooling: Annotated[
        str, output_flag("auto (the checkpoint's own, or else last), last or mean.", metavar="NAME")
    ] = "auto",
    normalize: Annotated[
        bool, output_flag("Scale each vector to length 1.", "--normalize")
    ] = False,
    prompt_name: Annotated[
        str | None,
        output_flag("One of the checkpoint's prompts, such as query or document.", metavar="NAME"),
    ] = None,
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = 1024,
) -> None:
    """Give each row of a corpus a vector."""
    from logitpack.jobs.tasks import Embedding

    task = Embedding(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        pooling=one_of("--pooling", pooling, ["auto", "last", "mean"]),
        normalize=normalize,
        prompt_name=prompt_name,
        images=files.corpus.columns.images,
    )
    run_job(task, files, [(name, load_options)])


# `logitpack compare`: how far one model's predictions on a corpus are from another's.


logger = logging.getLogger("logitpack")


@app.command()
@load_flags(side="other")
@load_flags(side="base")
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "chosen_column", "rejected_column", "labels")
def compare(
    *,
    base: Annotated[str, typer.Argument(metavar="BASE", help="The reference model.")],
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The changed one, or BASE again.")],
    files: Files,
    load_options: LoadKeywords,
    base_options: LoadKeywords,
    other_options: LoadKeywords,
    as_json: Annotated[bool, output_flag("Print one JSON object.", "--json")] = False,
    html: Annotated[
        Path | None, output_flag("Write a page of the tokens that differ most.", metavar="PAGE")
    ] = None,
    output_key: OutputKey = "comparison",
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the KL divergence, top-1 agreement and change in perplexity between two models."""
    from logitpack.cli.pages import worst_tokens_page
    from logitpack.jobs.tasks import Comparing
    from logitpack.jobs.totals import Differences
    from logitpack.jobs.write import to_json

    task = Comparing(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        labels=files.corpus.columns.labels,
        join=files.corpus.columns.join,
    )
    sides = [(base, load_options | base_options), (other, load_options | other_options)]
    if sides[0] == sides[1]:
        logger.warning("warning: both sides are the same; a flag such as --other-dtype changes one")
    totals = Differences()
    with files.job(task, streams="", page=html) as job:
        _check_vocabularies(sides)
        summary = files.run(job, sides, add=totals.add)
    if not totals.all_text.tokens:
        raise InputError(f"{job.name} has no text to compare on{job.first_fault}")
    figures = totals.figures() | {"window": min(info["max_length"] for info in summary.infos)}
    lines = labelled_differences(figures)
    if as_json:
        print(to_json(figures | dict(zip(("base", "other"), summary.infos, strict=True))))
    else:
        print_figures(lines)
    if html is not None:
        title = f"{_named(other, other_options)} against {_named(base, base_options)}"
        files.save_page(html, job, worst_tokens_page(title, lines, totals.worst, summary.tokenizer))


def _check_vocabularies(sides: Iterable[tuple[str, LoadKeywords]]) -> None:
    """Refuse different vocabularies before any weights are fetched."""
    from logitpack.api.compare import check_vocabularies
    from logitpack.checkpoints.saved import SavedModel
    from logitpack.checkpoints.tokenizer import load_tokenizer
    from logitpack.families import describe

    found: list[Any] = []
    for name, options in sides:
        saved = SavedModel(name, options.get("revision"), gguf_file=options.get("gguf_file"))
        if saved.adapter or "adapter" in options:
            return  # An adapter may resize the vocabulary, which shows only as it loads.
        places = () if saved.gguf else (saved.location,)
        tokenizer = load_tokenizer(options.get("tokenizer"), *places)
        found.append((describe(saved.config).architecture.vocab, tokenizer))
    check_vocabularies(*found)


def _named(name: str, options: LoadKeywords) -> str:
    return f"{name} ({', '.join(map(str, options.values()))})" if options else name
