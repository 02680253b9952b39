"""A race's report, as text."""

from collections.abc import Iterator
from typing import Any

import typer

from benchmarks.reports import Report, shown
from logitpack.cli.display import print_table, readable_size

_COLUMNS = {
    "batch": ("batch_size", "d"),
    "runs": ("count", "d"),
    "seconds": ("median", ".2f"),
    "spread": ("spread", ".0%"),
    "tokens/s": ("tokens_per_second", ",.0f"),
    "speed-up": ("logitpack_speedup", ".2f"),
    "of peak": ("share_of_peak", ".0%"),
    "padding": ("padding", ".1%"),
    "peak memory": ("memory", "s"),
    "cost/M tokens": ("cost_per_million_tokens", ".3g"),
}


def conditions(report: Report) -> str:
    model = report["model"]
    degrees = [f"{key} {model[key]}" for key in ("tp_degree", "dp_degree") if model[key] > 1]
    where = report["machine"]["cpu"] if model["backend"] == "xla" else model["device"]
    if model["backend"] == "torch" and model["torch_device"] == "cpu":
        where = report["machine"]["cpu"]
    threads = f"{model['threads']} thread{'s' * (model['threads'] > 1)}"
    return ", ".join(
        [model["name"], model["dtype"], f"{model['backend']} back end", *degrees, where, threads]
    )


def print_race(report: Report) -> None:
    typer.echo(f"{conditions(report)}\n")
    columns = {
        title: column
        for title, column in _COLUMNS.items()
        if report["price_per_hour"] or not title.startswith("cost")
    }
    rows = []
    for workload in report["workloads"]:
        for result in workload["results"]:
            values = result | result["seconds"] | {"count": len(result["seconds"]["runs"])}
            values["memory"] = readable_size(result["peak_host_bytes"])
            cells = [shown(values.get(key), style) for key, style in columns.values()]
            rows.append([workload["name"], result["contender"], *cells])
    print_table(["workload", "contender"], list(columns), rows)
    typer.echo(
        "\nSeconds are medians, and spread is the range over the median. Tokens are those asked"
    )
    typer.echo("(of a generation, its prompt). Speed-up is logitpack's tokens/s over the peer's.\n")
    for load in report["loads"]:
        compiling = load["compile_seconds"]
        extra = "" if compiling is None else f", and first compiled in {compiling:.1f} s"
        typer.echo(f"{load['contender']} loaded in {load['load_seconds']:.1f} s{extra}")
    for name, reason in report["absent"].items():
        typer.echo(f"{name} is absent: {reason}")
    for workload in report["workloads"]:
        for note in _notes(workload):
            typer.echo(f"{workload['name']}: {note}")


def _notes(workload: dict[str, Any]) -> Iterator[str]:
    counts = "{tokens_asked:,} tokens asked, {tokens_computed:,} computed in {forwards:,} forwards"
    if least := workload["seconds_at_peak"]:
        counts += (
            f"; {least:.2f} s at the peak, {workload['peak_flops_per_second'] / 1e9:,.0f} GFLOPS"
        )
    yield counts.format(**workload)
    for name, difference in workload["differences"].items():
        yield f"NO TIMES, because {name} disagrees with logitpack: {difference}"
    for name, failure in workload["failures"].items():
        yield f"{name} failed: {failure}"
    if len(workload["results"]) == 1:
        yield "no peer checked these answers"
    for result in workload["results"][1:]:
        name = result["contender"]
        if result["requests"] < workload["requests"]:
            yield (
                f"{name} ran a sample: the {result['requests']} requests of median length; "
                "its tokens/s are scaled to the whole workload"
            )
        if faults := result["logits_cache_faults"]:
            yield f"{name}'s logits cache gave {faults} wrong answers; they agree when run alone"
