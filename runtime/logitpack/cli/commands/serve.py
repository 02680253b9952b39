"""`logitpack serve`: a model over HTTP."""

import re
from functools import partial
from typing import Annotated, Any

import typer

import logitpack
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import InputError, import_extra
from logitpack.serving.limits import Limits

app = typer.Typer()


def _limit(description: str) -> Any:
    return typer.Option(metavar="N", min=1, help=description, rich_help_panel="Limits")


@app.command()
@load_flags()
def serve(
    *,
    name: ModelArgument,
    load_options: LoadKeywords,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="LOGITPACK_API_KEY", help="Require this bearer key."),
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Accept this name, beside localhost, as a request's Host or Origin. Repeatable.",
        ),
    ] = None,
    max_body_mib: Annotated[int, _limit("The size of a request.")] = Limits.body_mib,
    max_prompts: Annotated[int, _limit("Prompts in a request.")] = Limits.prompts,
    max_queue: Annotated[int, _limit("Prompts of all unanswered requests.")] = Limits.queue,
) -> None:
    """Serve a model to OpenAI, lm-eval and Manifest clients."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise InputError("the key is empty or has white space at an end; give another --api-key")
    for each in allowed_host or ():
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[\dA-Fa-f:.]+\]", each):
            raise InputError(
                "--allowed-host takes a name such as example.com, *.example.com or [fd00::1], "
                f"with no scheme or port, not {each!r:.60}"
            )
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve", "logitpack serve")
    from logitpack.serving import server

    limits = Limits(max_body_mib, max_prompts, max_queue)
    load = partial(logitpack.load, name, **load_options)
    server.serve(load, host, port, limits, api_key, allowed_host or ())
