"""The commands that measure jobs on files."""

import json as json_module
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.timing import Seconds, timed
from logitpack.cli.display import print_figures, print_table, readable_size
from logitpack.cli.options import LoadKeywords, load_flags
from logitpack.errors import Error


@load_flags(without=options.UNSHARED)
def files(
    *,
    inputs: Annotated[list[str], typer.Argument(help="Files of texts, continuations or choices.")],
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    repeats: options.Repeats = 3,
    json: options.Json = None,
) -> None:
    """Time a job that writes a folder, beside one call of the API on the same rows."""
    import logitpack
    from logitpack.jobs.corpus import Corpus
    from logitpack.jobs.read import Dialect
    from logitpack.jobs.rows import Columns
    from logitpack.jobs.run import Job, Runner
    from logitpack.jobs.tasks.scoring import Scoring

    corpus = Corpus(inputs, Columns(), Dialect())
    rows = [row for source in corpus.sources() for row in source.examples()]
    texts = [row.targets[0] for row in rows if row.is_document]
    pairs = [(row.context, each) for row in rows if not row.is_document for each in row.targets]

    def call() -> None:
        loaded.reset_prefix_cache()
        loaded.score(pairs)
        loaded.score_documents(texts)

    def job() -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            Job(Scoring(), corpus, folder) as job,
        ):
            for output in job.outputs:
                output.check()
            runner = Runner(job.task, corpus.columns, [loaded])
            runner.start(job.shards, job.folder)
            runner.run(job.outputs, lambda _: None)

    with logitpack.load(model, **load_options) as loaded:
        loaded.score(pairs[:64])
        loaded.score_documents(texts[:1])
        runs = [(timed(call)[0], timed(job)[0]) for _ in range(repeats)]
        api, file = map(Seconds.of, zip(*runs, strict=True))
        found = {"api": api.runs, "job": file.runs, "ratio": api.median / file.median}
        reports.publish("files", {"model": loaded.info, **found}, json)
    print_figures(
        [
            ("API", f"{api.median:.2f} s", f"spread {api.spread or 0:.1%}"),
            ("job", f"{file.median:.2f} s", f"spread {file.spread or 0:.1%}"),
            ("throughput", f"{api.median / file.median:.1%}", "of the API's"),
        ]
    )


def shards(
    *,
    model: Annotated[str, typer.Argument(help="A tiny model, so that the files take the time.")],
    rows: Annotated[int, typer.Option(min=1, help="Rows in each shard.")] = 20_000,
    count: Annotated[int, typer.Option(min=1, help="Shards.")] = 2,
    json: options.Json = None,
) -> None:
    """Time `logitpack score` and find its peak memory, with ten times the rows and the shards."""
    measure = partial(_measure, model)
    found = [
        measure(1, 1),
        measure(count, rows),
        measure(count, 10 * rows),
        measure(10 * count, rows),
    ]
    reports.publish("shards", {"model": model, "runs": found}, json)
    lines = [
        [f"{e['shards']:,}", f"{e['rows']:,}", f"{e['seconds']:.1f}", readable_size(e["peak"])]
        for e in found
    ]
    print_table([], ["shards", "rows in each", "seconds", "peak memory"], lines)


def _measure(model: str, count: int, rows: int) -> dict[str, Any]:
    import pyarrow as pa

    with tempfile.TemporaryDirectory() as name:
        for shard in range(count):
            with pa.output_stream(Path(name, f"{shard}.jsonl.zst")) as file:
                for row in range(shard * rows, (shard + 1) * rows):
                    fields = {"context": f"the cat {row // 3}", "continuation": f" sat {row}"}
                    file.write(f"{json_module.dumps(fields)}\n".encode())
        command = [str(Path(sys.executable).with_name("logitpack")), "score", model, name]
        child = subprocess.Popen([*command, "-o", f"{name}/scored/"])
        seconds, (_, child.returncode, usage) = timed(lambda: os.wait4(child.pid, 0))
    if child.returncode:
        raise Error("logitpack score failed; its message is above")
    return {"shards": count, "rows": rows, "seconds": seconds, "peak": usage.ru_maxrss * 1024}
