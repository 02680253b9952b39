"""The command that measures preference pairs."""

from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from logitpack.cli.display import print_figures
from logitpack.cli.options import LoadKeywords, load_flags


@load_flags(without=options.UNSHARED)
def preferences(
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    rows: Annotated[int, typer.Option(min=1)] = 2,
    prompt: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 768,
    reply: Annotated[int, typer.Option(min=1, help="Tokens in each reply.")] = 32,
    repeats: options.Repeats = 3,
    json: options.Json = None,
) -> None:
    """Time pairs of replies to long prompts, beside two forwards in transformers."""
    from transformers import AutoModelForCausalLM

    import logitpack
    from benchmarks.parts.preferences import measure

    with logitpack.load(model, **load_options) as loaded:
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=loaded.info["dtype"])
        found = measure(loaded, peer, rows, prompt, reply, repeats)
        reports.publish("preferences", {"model": loaded.info, **found}, json)
    print_figures([(name.replace("_", " "), f"{value:.3g}", "") for name, value in found.items()])
