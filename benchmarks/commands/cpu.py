"""The command that measures the CPU kernels."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.commands.races import Peers, Threads
from benchmarks.cpu.table import print_report

_PEERS = ("llama.cpp", "openvino")
_CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def cpu(
    model: options.Model = options.MODEL,
    peers: Peers = "llama.cpp,openvino",
    length: Annotated[int, typer.Option(min=8, help="Of the prefill, in tokens.")] = 512,
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="For int8's perplexity; else our changelog."
        ),
    ] = None,
    repeats: options.Repeats = 5,
    threads: Threads = None,
    json: options.Json = None,
) -> None:
    """Time scoring, prefill and decoding beside the processor's peak, llama.cpp and OpenVINO."""
    from benchmarks.cpu.measure import measure

    chosen = [] if peers == "none" else options.among("peer", peers.split(","), _PEERS)
    if text:
        prose = text.read_text("utf-8-sig")
    else:  # A released entry never changes, so runs of different versions can be compared.
        prose = _CHANGELOG.read_text("utf-8").partition("## 0.2.0\n")[2]
    figures = measure(model, chosen, prose, length, repeats, threads)
    print_report(reports.publish("cpu", figures, json))
