"""The command that measures the prefix cache."""

from dataclasses import asdict
from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from logitpack.cli.display import print_table
from logitpack.cli.options import LoadKeywords, load_flags


@load_flags(without=options.UNSHARED)
def agent(
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    steps: Annotated[int, typer.Option(min=1)] = 20,
    actions: Annotated[int, typer.Option(min=1)] = 8,
    scale: Annotated[float, typer.Option(min=0, help="Multiplies every length.")] = 1.0,
    repeats: options.Repeats = 3,
    json: options.Json = None,
) -> None:
    """Time an agent's actions on a growing history, with the prefix cache and without."""
    import logitpack
    from benchmarks.parts.agent import measure, steps_of

    with logitpack.load(model, **load_options) as loaded:
        episode = steps_of(loaded.vocab_size, steps, actions, scale)
        found = {
            name: measure(loaded, episode, name == "kept", repeats) for name in ("kept", "emptied")
        }
        report = {name: asdict(each) for name, each in found.items()}
        reports.publish("agent", {"model": loaded.info, **report}, json)
    rows = [
        [
            name,
            f"{each.tokens_computed:,}",
            f"{each.tokens_computed / each.tokens_distinct:.2f}",
            f"{each.seconds.median:.2f}",
            f"{found['emptied'].seconds.median / each.seconds.median:.1f}x",
        ]
        for name, each in found.items()
    ]
    print_table(["prefix cache"], ["computed", "over distinct", "seconds", "speed"], rows)
