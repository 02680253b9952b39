"""`logitpack embed`: each row of a file, with its vector added."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from logitpack.arguments import one_of
from logitpack.cli.file_options import (
    BatchRows,
    Output,
    OutputKey,
    Overwrite,
    Resume,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import run_job
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "image_column", documents_only=True)
def embed(
    *,
    name: ModelArgument,
    source: "Source",
    load_options: LoadKeywords,
    output: Output = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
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
    """Give each row of a file a vector."""
    from logitpack.jobs.tasks.embedding import Embedding
    from logitpack.jobs.writing.destination import Destination

    folder = source.path.parent if source.path and source.path.is_file() else Path()
    task = Embedding(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        pooling=one_of("--pooling", pooling, ["auto", "last", "mean"]),
        normalize=normalize,
        prompt_name=prompt_name,
        image_folder=folder if source.columns.images else None,
    )
    destination = Destination(output, source, resume=resume, overwrite=overwrite)
    run_job(task, source, destination, name, load_options)
