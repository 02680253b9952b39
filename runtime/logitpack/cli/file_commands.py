"""The commands that work on files: `score`, `perplexity`, `surprisal`, `embed` and `compare`."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import logitpack
from logitpack.arguments import one_of
from logitpack.cli import display
from logitpack.cli.file_flags import (
    CHAT_FLAGS,
    CHOICE_FLAGS,
    PAIR_FLAGS,
    Files,
    file_flags,
    input_flag,
    output_flag,
)
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import InputError

if TYPE_CHECKING:
    from logitpack.jobs.pairs import PairColumns
    from logitpack.jobs.rows import Columns, Fields
    from logitpack.jobs.run import Job, Show, Summary
    from logitpack.jobs.tasks import Scored, Task
    from logitpack.model import Model

_HELP = {
    "bos": "Start each window of a long text with a BOS, in place of its first token of context.",
    "json": "Print every total as one JSON object, in place of a table.",
    "table": "Print a table for people to read, in place of JSON Lines.",
    "tokens": "Add each token's id, its spelling in the vocabulary and its log-probability.",
    "top": "Add the K likeliest tokens at each position. It implies --tokens. K times a row's "
    "scored characters may be at most 500,000,000. For a very long document prefer JSON Lines, "
    "since Parquet holds a whole row in memory.",
    "entropy": "Add the entropy at each position, in nats. It implies --tokens.",
    "eos": "Score an EOS after each continuation of text. By default only pairs of replies get "
    "one.",
    "truncate": "Cut the end off a row that is too long to embed or classify, as "
    "sentence-transformers does, and mark it as truncated. By default such a row is refused.",
    "shaded": "Write a page of the first 100,000 tokens, each shaded by its surprisal. It cannot "
    "be combined with --resume or --ray.",
    "worst": "Write a page of the 100 tokens with the highest KL. It does not work with --ray.",
    "word": "The column of words, if each row is one word. They must be in reading order.",
    "group": "With --word-column: rows that agree in these columns are one text, and must be "
    "consecutive. By default each file is one text.",
    "bow": "Count the probability that a word ends as part of that word, as in minicons. By "
    "default it is part of the next word, whose first token holds the space.",
    "pooling": "How tokens make a vector: cls, last, mean or auto. auto is the checkpoint's own, "
    "or else mean for an encoder and last for a decoder.",
    "normalize": "Scale each vector to length 1. By default the checkpoint decides.",
    "prompt": "Put one of the checkpoint's prompts, such as query or document, before each text. "
    "Without it, the checkpoint's default prompt is used, if it has one.",
}
# Each of these ends the help of a command.
_NOTES = {
    "perplexity": "With -o, each row is also written with its score, which gains num_words and "
    "is_document. A perplexity is n/a, or null in JSON, if there is nothing to divide by or it is "
    "too large for a float.",
    "surprisal": "If a table gets a line for each word of a text, that text and any cell of over "
    "200 characters are written only on the first line. With another --output-key, such as lm, "
    "the new columns are lm.position and so on.\n\n"
    "With --word-column, a whole number is read as its digits. A null, any other number, or group "
    "columns that are all empty make a bad row. --skip-invalid then skips the rest of that text, "
    "and the next text too if the bad row's group cannot be read.",
    "compare": "With -o, each row is also written with its own figures, and with those of each "
    "token unless the output is a table. --json has more percentiles than the table, and the "
    "numbers of the first 1,000 flipped rows, counted from 1.\n\n"
    "Percentiles come from a histogram whose bins are 0.025% wide. Standard errors come from a "
    "bootstrap over whole rows, with 4,000 resamples and a fixed seed. If there are over 4,096 "
    "rows, they are first pooled at random into that many groups.",
}

_Models = list[tuple[str, LoadKeywords]]
_BosPerWindow = Annotated[bool, typer.Option("--bos-per-window", help=_HELP["bos"])]
_Truncate = Annotated[bool, typer.Option("--truncate", help=_HELP["truncate"])]
_AsJson = Annotated[bool, output_flag(_HELP["json"], "--json")]

app = typer.Typer()
logger = logging.getLogger("logitpack")


@app.command()
@load_flags()
@file_flags(*CHAT_FLAGS, *CHOICE_FLAGS, *PAIR_FLAGS)
def score(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    table: Annotated[bool, output_flag(_HELP["table"], "--table")] = False,
    tokens: Annotated[bool, output_flag(_HELP["tokens"], "--tokens")] = False,
    top_logprobs: Annotated[int, output_flag(_HELP["top"], metavar="K", min=0)] = 0,
    entropy: Annotated[bool, output_flag(_HELP["entropy"], "--entropy")] = False,
    add_eos: Annotated[bool | None, typer.Option(help=_HELP["eos"])] = None,
    bos_per_window: _BosPerWindow = False,
    truncate: _Truncate = False,
) -> None:
    """Score each row: a continuation, choices, two replies, a chat, a text or a pair of texts."""
    from logitpack.jobs.tasks.scoring import Choosing, Scoring

    task = Scoring(
        **files.task_options,
        tokens=tokens,
        top_logprobs=top_logprobs,
        entropy=entropy,
        bos_per_window=bos_per_window,
        add_eos=add_eos,
        join=files.corpus.columns.join,
        reranks=cast("PairColumns", files.corpus.columns).names_pair,
        truncate=truncate,
    )
    if labels := files.corpus.columns.labels:
        task = Choosing(**vars(task), labels=labels)
    if table and (files.output not in (None, "-") or task.is_per_token):
        raise InputError("--table prints a line per text; leave out -o and the per-token flags")
    with _checked_job(files, task, stdout_format=None if table else "jsonl") as job:
        _run(files, job, [(name, load_options)], show=display.print_scores if table else None)


@app.command(epilog=_NOTES["perplexity"])
@load_flags()
@file_flags(*CHAT_FLAGS)
def perplexity(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    as_json: _AsJson = False,
    html: Annotated[Path | None, output_flag(_HELP["shaded"], metavar="PAGE")] = None,
    bos_per_window: _BosPerWindow = False,
) -> None:
    """Measure the token, word and byte perplexity of all the text in a corpus."""
    from logitpack.cli.pages import PerplexityPage
    from logitpack.jobs.tasks.scoring import Perplexity
    from logitpack.jobs.totals import Totals

    if html and files.resume:
        raise InputError("--html shows the first tokens of this run; leave out --html or --resume")
    task = Perplexity(**files.task_options, bos_per_window=bos_per_window)
    totals, page = Totals(), PerplexityPage()
    with _checked_job(files, task, page=html) as job:
        show = page.add if html else None
        summary = _run(files, job, [(name, load_options)], show=show, add=totals.add)
    if not totals.tokens:
        raise InputError(f"{job.name} has no text to score{job.first_fault}")
    figures = totals.figures(window=summary.infos[0]["max_length"])
    if _is_masked(summary.infos[0]):
        figures |= {"is_pseudo": True, "stride": 1}  # Each token has a window of its own.
    lines = display.labelled_totals(figures)
    if as_json:
        print(json.dumps(figures))
    else:
        display.print_figures(lines)
    if html is not None:
        _save_page(files, job, html, page.render(f"{Path(job.name).name}, scored by {name}", lines))


@app.command(epilog=_NOTES["surprisal"])
@load_flags()
@file_flags("region_columns", documents_only=True, output_key="surprisal")
def surprisal(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    word_column: Annotated[str | None, input_flag(_HELP["word"], metavar="NAME")] = None,
    group_columns: Annotated[str | None, input_flag(_HELP["group"], metavar="A,B,...")] = None,
    bits: Annotated[bool, output_flag("Give bits in place of nats.", "--bits")] = False,
    bow_correction: Annotated[bool, typer.Option("--bow-correction", help=_HELP["bow"])] = False,
) -> None:
    """Measure the surprisal of each word, or of each of your own regions, as a tidy CSV table."""
    from logitpack.jobs.tasks.surprisal import Surprisals, WordSurprisals

    columns = _surprisal_columns(files.corpus.columns, word_column, group_columns)
    files = replace(files, corpus=replace(files.corpus, columns=columns))
    task_type = Surprisals if word_column is None else WordSurprisals
    task = task_type(
        **files.task_options, columns=columns, bits=bits, bow_correction=bow_correction
    )
    with _checked_job(files, task, stdout_format="csv") as job:
        _run(files, job, [(name, load_options)])


def _surprisal_columns(
    given: "Columns", word_column: str | None, group_columns: str | None
) -> "Columns":
    from logitpack.jobs.rows import SentenceColumns, WordColumns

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


@app.command()
@load_flags()
@file_flags(
    *CHAT_FLAGS, "image_column", documents_only=True, output_key="embedding", batch_rows=1024
)
def embed(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    pooling: Annotated[str, output_flag(_HELP["pooling"], metavar="NAME")] = "auto",
    normalize: Annotated[bool, output_flag(_HELP["normalize"], "--normalize")] = False,
    prompt_name: Annotated[str | None, output_flag(_HELP["prompt"], metavar="NAME")] = None,
    truncate: _Truncate = False,
) -> None:
    """Give each row of a corpus a vector."""
    from logitpack.jobs.tasks.pooling import Embedding

    task = Embedding(
        **files.task_options,
        pooling=one_of("--pooling", pooling, ["auto", "cls", "last", "mean"]),
        normalize=normalize,
        prompt_name=prompt_name,
        truncate=truncate,
        images=files.corpus.columns.images,
    )
    with _checked_job(files, task, stdout_format="jsonl") as job:
        _run(files, job, [(name, load_options)])


@app.command(epilog=_NOTES["compare"])
@load_flags(side="other")
@load_flags(side="base")
@load_flags()
@file_flags(*CHAT_FLAGS, *CHOICE_FLAGS, output_key="comparison")
def compare(
    *,
    base: Annotated[
        str,
        typer.Argument(metavar="BASE", help="The reference model: a hub id, folder or GGUF file."),
    ],
    other: Annotated[
        str,
        typer.Argument(
            metavar="OTHER", help="The changed model, or BASE again. It needs the same vocabulary."
        ),
    ],
    files: Files,
    load_options: LoadKeywords,
    base_options: LoadKeywords,
    other_options: LoadKeywords,
    as_json: _AsJson = False,
    html: Annotated[Path | None, output_flag(_HELP["worst"], metavar="PAGE")] = None,
) -> None:
    """Measure the KL divergence, top-1 agreement and change in perplexity between two models."""
    from logitpack.cli.pages import comparison_page
    from logitpack.jobs.tasks.compare import Comparing
    from logitpack.jobs.totals import Differences
    from logitpack.jobs.write import to_json

    task = Comparing(
        **files.task_options,
        labels=files.corpus.columns.labels,
        join=files.corpus.columns.join,
    )
    sides = [(base, load_options | base_options), (other, load_options | other_options)]
    if sides[0] == sides[1]:
        logger.warning("warning: both sides are the same; a flag such as --other-dtype changes one")
    totals = Differences()
    with _checked_job(files, task, page=html) as job:
        _check_vocabularies(sides)
        summary = _run(files, job, sides, add=totals.add)
    if not totals.all_text.tokens:
        raise InputError(f"{job.name} has no text to compare on{job.first_fault}")
    figures = totals.figures() | {"window": min(info["max_length"] for info in summary.infos)}
    lines = display.labelled_differences(figures)
    if as_json:
        print(to_json(figures | dict(zip(("base", "other"), summary.infos, strict=True))))
    else:
        display.print_figures(lines)
    if html is not None:
        title = f"{_named(other, other_options)} against {_named(base, base_options)}"
        page = comparison_page(title, lines, totals.worst, summary.tokenizer)
        _save_page(files, job, html, page)


def _check_vocabularies(sides: _Models) -> None:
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


@contextmanager
def _checked_job(
    files: Files, task: "Task", stdout_format: str | None = None, page: Path | None = None
) -> Iterator["Job"]:
    """The job, once its rows have been checked. `page` is an HTML file that it will write."""
    from logitpack.jobs.run import Job

    if files.output == "-" and task.has_totals:
        raise InputError("the totals go to standard output; give -o a file for the rows")
    if page and files.ray:
        raise InputError("--html needs the model on this machine; leave out --html or --ray")
    if page and files.output and page.resolve() == Path(files.output).resolve():
        raise InputError("-o and --html name the same file; give each its own")
    job = Job(
        task,
        files.corpus,
        files.output,
        stdout_format,
        resume=files.resume,
        overwrite=files.overwrite,
    )
    if files.ray and not job.folder:
        raise InputError("--ray gives each input to a worker; name a folder with -o FOLDER/")
    if page:
        _check_page(files, job, page)
    with job:
        with display.Progress(len(job.sources), unit="files checked") as progress:
            if files.ray:
                from logitpack.integrations.ray.files import check_on_ray

                check_on_ray(job, progress.advance)
            else:
                for output in job.outputs:
                    output.check()
                    progress.advance(len(output.shard.sources))
        job.refuse_if_all_skipped()
        if job.folder:
            job.folder.refuse_repeats(job.files)
        try:
            yield job
        except KeyboardInterrupt:
            if job.files:
                logger.info("stopped; the same command with --resume goes on from here")
            raise


def _run(
    files: Files,
    job: "Job",
    models: _Models,
    show: "Show | None" = None,
    add: Callable[["Fields"], None] | None = None,
) -> "Summary":
    """Load the models and do the job. `add` gets each row's result, whichever run scored it."""
    from logitpack.jobs.run import Runner

    done = sum(each.record.done.rows for each in job.outputs if each.record)
    # The results in files are read back at the end, and the others are added as they come.
    add_now = None if job.files else add

    def on_batch(batch: list[tuple["Scored", "Fields"]], model: "Model") -> None:
        if add_now:
            for _, result in batch:
                add_now(result)
        if show:
            show(batch, model)

    with ExitStack() as stack:
        local = [] if files.ray else models
        loaded = [stack.enter_context(logitpack.load(name, **options)) for name, options in local]
        started = time.monotonic()
        progress = stack.enter_context(display.Progress(job.num_rows, done))
        if files.ray:
            from logitpack.integrations.ray.files import run_on_ray

            summary = run_on_ray(job, models, files.workers, progress.advance)
        else:
            runner = Runner(job.task, files.corpus.columns, loaded)
            runner.start(job.shards, job.folder)
            # The bar would be drawn over rows that go to the same terminal.
            while_writing = nullcontext if job.files else progress.hidden
            summary = runner.run(
                job.outputs, progress.advance, on_batch if show or add_now else None, while_writing
            )
    job.refuse_if_all_skipped()
    _report(job, summary, time.monotonic() - started)
    if add:
        for result in job.saved_results():
            add(result)
    return summary


def _report(job: "Job", summary: "Summary", seconds: float) -> None:
    from logitpack.jobs.tasks.scoring import Scoring
    from logitpack.jobs.tasks.surprisal import Surprisals

    counts, info = summary.counts, summary.infos[0]
    if not job.num_rows:
        logger.warning("warning: %s has no rows", job.name)
    if counts["earlier"]:
        verb = "was" if counts["earlier"] == 1 else "were"
        logger.info(f"{display.counted(counts['earlier'], 'row')} {verb} done by an earlier run")
    if counts["truncated"]:
        logger.warning(
            f"warning: {display.counted(counts['truncated'], 'request')} lost the start of the "
            f"context, to fit {info['max_length']:,} tokens (--max-length)"
        )
    if counts["cut"]:
        logger.info(f"--truncate cut {display.counted(counts['cut'], 'request')} to fit")
    if _is_masked(info) and isinstance(job.task, Scoring | Surprisals):
        logger.info(
            "this is a masked model, so each token was scored with the text on both sides in view: "
            "the figures are pseudo-log-likelihoods, which a causal model's do not compare with"
        )
    if job.num_skipped:
        logger.warning(
            f"warning: skipped {display.counted(job.num_skipped, 'row')}{job.first_fault}"
        )
    display.summarise(
        info["backend"], counts["requests"], counts["asked"], counts["computed"], seconds
    )


def _is_masked(info: dict[str, Any]) -> bool:
    return "score" in info["tasks"] and "generate" not in info["tasks"]


def _check_page(files: Files, job: "Job", path: Path) -> None:
    from logitpack.jobs.write import check_target

    remedy = None if files.overwrite or files.resume else "--overwrite replaces it"
    check_target(path, job.inputs, remedy)


def _save_page(files: Files, job: "Job", path: Path, page: bytes) -> None:
    from logitpack.jobs.write import replacing

    _check_page(files, job, path)  # Another run may have written it while this one was scoring.
    with replacing(path, job.shards[0].mode) as file:
        file.write(page)
