"""Runs a job for a command that works on files."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import logitpack
from logitpack.cli.options import LoadKeywords
from logitpack.cli.progress import Progress, counted, summarise
from logitpack.errors import InputError

if TYPE_CHECKING:
    from logitpack.jobs.corpus import Corpus
    from logitpack.jobs.rows import Fields
    from logitpack.jobs.run import Job, Show, Summary
    from logitpack.jobs.tasks import Scored, Task
    from logitpack.model import Model

Models = list[tuple[str, LoadKeywords]]

logger = logging.getLogger("logitpack")


@dataclass(frozen=True)
class Files:
    """What the flags say of a job's inputs and outputs, and of where it runs."""

    corpus: Corpus
    output: str | None
    resume: bool
    overwrite: bool
    ray: bool
    workers: int | None

    @contextmanager
    def job(self, task: Task, streams: str = "jsonl", page: Path | None = None) -> Iterator[Job]:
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
        job: Job,
        models: Models,
        show: Show | None = None,
        add: Callable[[Fields], None] | None = None,
    ) -> Summary:
        """Load the models and do the job. `add` gets each row's result, whichever run scored it."""
        from logitpack.jobs.run import Runner

        shards = [each.shard for each in job.outputs]
        total = sum(s.end.rows for s in shards if s.end) if all(s.end for s in shards) else None
        done = sum(each.record.done.rows for each in job.outputs if each.record)
        # The results in files are read back at the end, and the others are added as they come.
        add_now = None if job.files else add

        def on_batch(batch: list[tuple[Scored, Fields]], model: Model) -> None:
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

    def save_page(self, path: Path, job: Job, page: bytes) -> None:
        from logitpack.jobs.write import replacing

        self._check_page(path, job)  # Another run may have written it while this one was scoring.
        with replacing(path, job.outputs[0].shard.mode) as file:
            file.write(page)

    def _check_page(self, path: Path, job: Job) -> None:
        from logitpack.jobs.write import check_target

        check_target(
            path, job.inputs, None if self.overwrite or self.resume else "--overwrite replaces it"
        )


def run_job(task: Task, files: Files, models: Models, streams: str = "jsonl") -> None:
    """Check the rows, load the model, and write each row with what the task adds to it."""
    with files.job(task, streams) as job:
        files.run(job, models)


def _report(job: Job, summary: Summary, seconds: float) -> None:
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
