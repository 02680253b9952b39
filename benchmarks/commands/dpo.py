"""The command that measures DPO's reference pass."""

from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from logitpack.cli.display import print_figures
from logitpack.errors import import_extra

_SHOWN = ("seconds", "trl_seconds", "trl_batch_size", "speed", "largest_difference")


def dpo(
    *,
    model: options.Model = options.MODEL,
    rows: Annotated[int, typer.Option(min=1)] = 8,
    prompt: Annotated[int, typer.Option(min=1, help="Mean words in a prompt.")] = 192,
    reply: Annotated[int, typer.Option(min=1, help="Mean words in a reply.")] = 96,
    batch_sizes: Annotated[str, typer.Option(help="TRL runs at the best of these.")] = "1,2,4,8",
    repeats: options.Repeats = 3,
    json: options.Json = None,
) -> None:
    """Time the reference pass of our DPO trainer beside TRL's, and check that they agree."""
    sizes = options.numbers("--batch-sizes", batch_sizes)
    import_extra("trl", "trl", "this benchmark")
    from benchmarks.parts.dpo import measure, pairs_of

    found = measure(model, pairs_of(rows, prompt, reply), sizes, repeats)
    shape = {"model": model, "rows": rows, "prompt": prompt, "reply": reply}
    reports.publish("dpo", shape | found, json)
    print_figures([(name.replace("_", " "), f"{found[name]:.3g}", "") for name in _SHOWN])
