"""What the commands on files share: their flags, and running a job."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import logitpack
from logitpack.cli.display import Progress, counted, summarise
from logitpack.cli.options import Command, LoadKeywords
from logitpack.errors import InputError

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Corpus
    from logitpack.jobs.rows import Fields
    from logitpack.jobs.run import Job, Show, Summary
    from logitpack.jobs.tasks import Scored, Task
    from logitpack.model import Model


# Runs a job for a command that works on files.


Models = list[tuple[str, LoadKeywords]]

logger = logging.getLogger("logitpack")


@dataclass(frozen=True)
class Files:
    """What the flags say of a job's inputs and outputs, and of where it runs."""

    corpus: "Corpus"
    output: str | None
    resume: bool
    overwrite: bool
    ray: bool
    workers: int | None

    @contextmanager
    def job(
        self, task: "Task", streams: str = "jsonl", page: Path | None = None
    ) -> Iterator["Job"]:
        """The job, once its rows have been checked. `page` is an HTML file that it will write."""
        from logitpack.jobs.run import Job

        if self.workers and not self.ray:
            raise InputError("--workers is for Ray; pass --ray too, or --dp-degree on one machine")
        if self.output == "-" and task.has_totals:
            raise InputError("the totals go to standard output; give -o a file for the rows")
        if page and self.ray:
            raise InputError("--html needs the model on this machine; leave out --html or --ray")
        if page and self.output and page.resolve() == Path(self.output).resolve():
            raise InputError("-o and --html name the same file; give each its own")
        job = Job(task, self.corpus, self.output, self.resume, self.overwrite, streams)
        if self.ray and not job.folder:
            raise InputError("--ray gives each input to a worker; name a folder with -o FOLDER/")
        if page:
            self._check_page(page, job)
        with job:
            with Progress(len(job.sources), unit="files checked") as progress:
                if self.ray:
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

    def run(
        self,
        job: "Job",
        models: Models,
        show: "Show | None" = None,
        add: Callable[["Fields"], None] | None = None,
    ) -> "Summary":
        """Load the models and do the job. `add` gets each row's result, whichever run scored it."""
        from logitpack.jobs.run import Runner

        shards = [each.shard for each in job.outputs]
        total = sum(s.end.rows for s in shards if s.end) if all(s.end for s in shards) else None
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
            if self.ray:
                from logitpack.integrations.ray.files import run_on_ray

                started, progress = time.monotonic(), stack.enter_context(Progress(total, done))
                summary = run_on_ray(job, models, self.workers, progress.advance)
            else:
                loaded = [stack.enter_context(logitpack.load(name, **own)) for name, own in models]
                started, progress = time.monotonic(), stack.enter_context(Progress(total, done))
                runner = Runner(job.task, self.corpus.columns, loaded)
                runner.start(shards, job.folder)
                # The bar would be drawn over rows that go to the same terminal.
                aside = nullcontext if job.files else progress.hidden
                summary = runner.run(
                    job.outputs, progress.advance, on_batch if show or add_now else None, aside
                )
        job.refuse_if_all_skipped()
        _report(job, summary, time.monotonic() - started)
        if add:
            for result in job.saved_results():
                add(result)
        return summary

    def save_page(self, path: Path, job: "Job", page: bytes) -> None:
        from logitpack.jobs.write import replacing

        self._check_page(path, job)  # Another run may have written it while this one was scoring.
        with replacing(path, job.outputs[0].shard.mode) as file:
            file.write(page)

    def _check_page(self, path: Path, job: "Job") -> None:
        from logitpack.jobs.write import check_target

        check_target(
            path, job.inputs, None if self.overwrite or self.resume else "--overwrite replaces it"
        )


def run_job(task: "Task", files: Files, models: Models, streams: str = "jsonl") -> None:
    """Check the rows, load the model, and write each row with what the task adds to it."""
    with files.job(task, streams) as job:
        files.run(job, models)


def _report(job: "Job", summary: "Summary", seconds: float) -> None:
    counts, info, shards = summary.counts, summary.infos[0], [each.shard for each in job.outputs]
    if not any(shard.end and shard.end.rows for shard in shards):
        logger.warning("warning: %s has no rows", job.name)
    if counts["earlier"]:
        verb = "was" if counts["earlier"] == 1 else "were"
        logger.info(f"{counted(counts['earlier'], 'row')} {verb} done by an earlier run")
    if counts["truncated"]:
        logger.warning(
            f"warning: {counted(counts['truncated'], 'request')} lost the start of the context, "
            f"to fit {info['max_length']:,} tokens (--max-length)"
        )
    if skipped := sum(shard.skipped for shard in shards):
        logger.warning(f"warning: skipped {counted(skipped, 'row')}{job.first_fault}")
    summarise(info["backend"], counts["requests"], counts["asked"], counts["computed"], seconds)


# The flags for a job's input and output, declared once for the commands that work on files.


_EXTRA = (
    "chat_template_kwargs",
    "messages_column",
    "chosen_column",
    "rejected_column",
    "labels",
    "region_columns",
    "image_column",
)
_WITH_CONTEXT = ("context_column", "continuation_column", "choices_column", "join")


def _flag(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Input")


def _column(description: str) -> Any:
    return _flag(description, metavar="NAME")


def output_flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="Output", **settings)


OutputKey = Annotated[str, output_flag("The key that each row gains.", metavar="NAME")]
BatchRows = Annotated[
    int, typer.Option(help="Rows that are scored and saved together.", metavar="N", min=1)
]
SkipInvalid = Annotated[bool, _flag("Report bad rows and go on.", "--skip-invalid")]
BosPerWindow = Annotated[
    bool, typer.Option("--bos-per-window", help="Start each window of a long text with a BOS.")
]


def _files(
    *,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Files, folders or patterns; - for standard input; or with --split, a hub id.",
        ),
    ],
    context_column: Annotated[
        list[str] | None, _column("If not 'context', or 'prompt' before two replies.")
    ] = None,
    continuation_column: Annotated[
        list[str] | None, _column("What is scored after the context, if not 'continuation'.")
    ] = None,
    choices_column: Annotated[
        list[str] | None, _column("Lists of choices, if not 'choices'; or repeat it per choice.")
    ] = None,
    text_column: Annotated[list[str] | None, _column("Whole documents, if not 'text'.")] = None,
    messages_column: Annotated[list[str] | None, _column("Chats, if not 'messages'.")] = None,
    chosen_column: Annotated[
        list[str] | None, _column("Preferred replies, if not 'chosen'.")
    ] = None,
    rejected_column: Annotated[
        list[str] | None, _column("The other replies, if not 'rejected'.")
    ] = None,
    labels: Annotated[
        str | None, _flag("The choices of every row, such as yes,no.", metavar="A,B,...")
    ] = None,
    join: Annotated[
        str | None,
        _flag(
            "What goes between a context and what follows it, such as ' ' or ''.", metavar="TEXT"
        ),
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, _flag("Options for the chat template, as a JSON object.", metavar="JSON")
    ] = None,
    region_columns: Annotated[
        str | None, _flag("The columns that hold a sentence's parts, in order.", metavar="A,B,...")
    ] = None,
    image_column: Annotated[
        str | None, _column("Paths of images, from the file's folder, in place of text.")
    ] = None,
    lines: Annotated[bool, _flag("Take each line of plain text as a document.", "--lines")] = False,
    format: Annotated[
        str | None, _flag("jsonl, json, csv, tsv, xlsx, parquet, arrow or text.", metavar="NAME")
    ] = None,
    encoding: Annotated[
        str | None, _flag("If not UTF-8, and the file has no byte-order mark.", metavar="NAME")
    ] = None,
    delimiter: Annotated[str | None, _flag("What separates cells.", metavar="CHAR")] = None,
    quotes: Annotated[
        bool | None,
        _flag("Whether quotes in a table enclose cells, or are text.", "--quotes/--no-quotes"),
    ] = None,
    sheet: Annotated[str | None, _flag("The workbook's sheet.", metavar="NAME")] = None,
    split: Annotated[
        str | None, _flag("The split of a data set on the hub or in a folder.", metavar="NAME")
    ] = None,
    subset: Annotated[
        str | None, _flag("The subset (config) of a data set on the hub.", metavar="NAME")
    ] = None,
    output: Annotated[
        str | None,
        output_flag(
            "A file, whose suffix names its format; or FOLDER/, for one output for each input.",
            "--output",
            "-o",
            metavar="OUT",
        ),
    ] = None,
    resume: Annotated[
        bool, output_flag("Go on with OUT from where it stopped.", "--resume")
    ] = False,
    overwrite: Annotated[bool, output_flag("Replace what exists.", "--overwrite")] = False,
    ray: Annotated[
        bool, typer.Option("--ray", help="Spread the input files over a running Ray cluster.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(help="With --ray: the copies of the model.", metavar="N", min=1)
    ] = None,
    documents_only: bool = False,
) -> Files:
    from logitpack.jobs.corpus import Corpus, Dialect
    from logitpack.jobs.rows import Columns

    if image_column and text_column:
        raise InputError("pass --image-column or --text-column, not both; run once for each")
    chosen = _only("--chosen-column", chosen_column)
    rejected = _only("--rejected-column", rejected_column)
    columns = Columns(
        _only("--context-column", context_column),
        _only("--continuation-column", continuation_column),
        tuple(choices_column or ()),
        image_column or _only("--text-column", text_column),
        _only("--messages-column", messages_column),
        (chosen or "chosen", rejected or "rejected") if chosen or rejected else (),
        _listed("--region-columns", region_columns, at_least=1),
        _listed("--labels", labels, at_least=2),
        documents_only,
        images=bool(image_column),
        join=join,
        template_kwargs=chat_template_kwargs,
    )
    delimiter = "\t" if delimiter == r"\t" else delimiter
    dialect = Dialect(format, lines, encoding or "utf-8", delimiter, quotes, sheet)
    corpus = Corpus(inputs, columns, dialect, split, subset)
    return Files(corpus, output, resume, overwrite, ray, workers)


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


def file_flags(*extra: str, documents_only: bool = False) -> Callable[[Command], Command]:
    """Give a command INPUT and the flags for files. It receives them as its `files` argument.

    `extra` names the flags of `_EXTRA` that it takes. With `documents_only`, rows have no context.
    """
    left_out = {"documents_only", *_EXTRA, *(_WITH_CONTEXT if documents_only else ())} - {*extra}
    flags = {n: p for n, p in inspect.signature(_files).parameters.items() if n not in left_out}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            command(**arguments, files=_files(**given, documents_only=documents_only))

        own = dict(inspect.signature(command).parameters)
        del own["files"]
        parameters = [*own.values(), *flags.values()]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate
