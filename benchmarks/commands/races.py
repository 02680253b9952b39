"""The commands that run logitpack beside its peers."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.race import chart as charts
from benchmarks.race.table import print_race
from logitpack.cli.options import LoadKeywords, load_flags
from logitpack.errors import Error, InputError

if TYPE_CHECKING:
    from benchmarks.race.race import Rules
    from benchmarks.workloads.workload import Workload


def _drawable(path: Path | None) -> Path | None:
    if path is not None and path.suffix not in charts.FORMATS:
        raise InputError(f"a chart's name must end in {', '.join(charts.FORMATS)}, not {path.name}")
    if path is not None and not find_spec("matplotlib"):
        raise Error("a chart needs matplotlib; install it")
    return options.writable(path)


ALL_PEERS = "hf,loop,neuronx-loop,neuronx-all-logits"
Peers = Annotated[str, typer.Option(metavar="NAME,...", help="Who else runs, or none.")]
Threads = Annotated[int | None, typer.Option(min=1, help="For all. By default PyTorch decides.")]
PeerSeconds = Annotated[
    float | None,
    typer.Option(
        min=0, help="A peer stops repeating a workload once it has spent this long on it."
    ),
]
Tolerance = Annotated[
    float | None, typer.Option(min=0, help="In nats a token. By default 0.001 in float32.")
]
Price = Annotated[float | None, typer.Option(min=0, help="Of the machine, for an hour.")]
Chart = Annotated[Path | None, typer.Option(callback=_drawable, help="Draw an SVG, PNG or PDF.")]


@load_flags(without=options.UNSHARED)
def compare(
    workloads: options.Workloads = None,
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    limit: options.Limit = None,
    include_path: options.IncludePath = None,
    peers: Peers = ALL_PEERS,
    repeats: options.Repeats = 3,
    peer_seconds: PeerSeconds = None,
    batch_sizes: Annotated[
        str | None, typer.Option(metavar="N,...", help="Those to search, for every peer.")
    ] = None,
    loop_sample: Annotated[
        int, typer.Option(min=1, help="Token loops run this many sequences of each workload.")
    ] = 64,
    threads: Threads = None,
    tolerance: Tolerance = None,
    price: Price = None,
    json: options.Json = None,
    chart: Chart = None,
) -> None:
    """Time workloads, by default the generated ones, beside each peer at its best batch size."""
    from benchmarks.race.race import Rules
    from benchmarks.workloads import generated, sources

    rules = Rules(
        peers=_peers(peers),
        repeats=repeats,
        peer_seconds=peer_seconds,
        batch_sizes=None if batch_sizes is None else options.numbers("--batch-sizes", batch_sizes),
        loop_sample=loop_sample,
        threads=threads,
        tolerance=tolerance,
        price=price,
    )
    names = workloads or generated.SHAPES
    found = [each for name in names for each in sources.find(name, limit, include_path)]
    _race(model, load_options, found, rules, json, chart)


@load_flags(without=options.UNSHARED)
def logits(
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    batch: Annotated[int, typer.Option(min=1)] = 2,
    length: Annotated[int, typer.Option(min=1)] = 205,
    peers: Peers = ALL_PEERS,
    repeats: options.Repeats = 9,
    peer_seconds: PeerSeconds = 20,
    threads: Threads = None,
    tolerance: Tolerance = None,
    price: Price = None,
    json: options.Json = None,
    chart: Chart = None,
) -> None:
    """Time all logits of one batch, beside transformers' one forward (hf) and the token loop."""
    from benchmarks.race.race import Rules
    from benchmarks.workloads.generated import logits_batch

    rules = Rules(
        peers=_peers(peers),
        repeats=repeats,
        peer_seconds=peer_seconds,
        batch_sizes=(batch,),
        loop_sample=batch,
        threads=threads,
        tolerance=tolerance,
        price=price,
    )
    _race(model, load_options, [logits_batch(batch, length)], rules, json, chart)


def chart(
    report: Annotated[Path, typer.Argument(help="What --json wrote.")],
    output: Annotated[Path, typer.Argument(callback=_drawable, help="An SVG, PNG or PDF.")],
) -> None:
    """Draw the chart of an earlier `compare` or `logits`."""
    charts.draw(reports.read(report, "compare"), output)


def _peers(text: str) -> list[str]:
    from benchmarks.contenders.peers import PEERS

    return [] if text == "none" else options.among("peer", text.split(","), PEERS)


def _race(
    model: str,
    load_options: LoadKeywords,
    workloads: list["Workload"],
    rules: "Rules",
    json: Path | None,
    chart: Path | None,
) -> None:
    from benchmarks.race.race import race

    report = reports.publish("compare", race(model, load_options, workloads, rules), json)
    print_race(report)
    if chart is not None:
        charts.draw(report, chart)
    if differing := [each["name"] for each in report["workloads"] if each["differences"]]:
        raise Error(f"answers differ on {', '.join(differing)}")
