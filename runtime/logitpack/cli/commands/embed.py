"""`logitpack embed`: each row of a corpus, with its vector added."""

from typing import Annotated

import typer

from logitpack.arguments import one_of
from logitpack.cli.file_options import (
    BatchRows,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import Files, run_job
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags

app = typer.Typer()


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
