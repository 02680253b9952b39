"""`logitpack score`: each row of a corpus, with its score added."""

from typing import Annotated

import typer

from logitpack.cli.file_options import (
    BatchRows,
    BosPerWindow,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import Files, run_job
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS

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
    from logitpack.cli.score_table import print_scores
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
