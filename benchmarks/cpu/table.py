"""The report of `cpu`, as text."""

from collections.abc import Iterator

import typer

from benchmarks.reports import Report, shown
from logitpack.cli.display import print_table

_UNSHARED = ("passages", "documents")
_UNQUANTISED = ("llama.cpp F32", "llama.cpp BF16", "llama.cpp F16")


def print_report(report: Report) -> None:
    model, peak = report["models"]["float32"], report["peak_flops_per_second"]
    typer.echo(f"{model['name']}, {report['machine']['cpu']}, {model['device']}")
    limits = f"peak {peak / 1e9:,.0f} GFLOPS, " if peak else ""
    bandwidth = report["memory_bytes_per_second"] / 1e9
    typer.echo(f"{model['threads']} threads: {limits}memory read at {bandwidth:.0f} GB/s\n")
    rows = [
        [
            job,
            name,
            f"{result['tokens_per_second']:,.0f}",
            shown(result["seconds"]["spread"], ".0%"),
            f"{result['gap']:.0e}" if result["gap"] else "",
        ]
        for job, own in report["jobs"].items()
        for name, result in own["results"].items()
    ]
    print_table(["job", "runtime"], ["tokens/s", "spread", "gap from float32"], rows)
    typer.echo()
    print_table(["logitpack"], ["result"], list(_comparisons(report)))
    for name, reason in report["absent"].items():
        typer.echo(f"{name} is absent: {reason}")


def _comparisons(report: Report) -> Iterator[list[str]]:
    jobs, peak = report["jobs"], report["peak_flops_per_second"]

    def against(job: str, ours: str, *others: str) -> Iterator[list[str]]:
        speeds = {name: each["tokens_per_second"] for name, each in jobs[job]["results"].items()}
        best = max(speeds.keys() & others, key=speeds.__getitem__, default=None)
        if best and ours in speeds:
            yield [f"{job} in {ours}, against {best}", f"{speeds[ours] / speeds[best]:.2f}x"]

    for job in _UNSHARED if peak else ():
        seconds = jobs[job]["results"]["float32"]["seconds"]["median"]
        share = jobs[job]["necessary_flops"] / seconds / peak
        yield [f"{job} in float32, as a share of the peak", f"{share:.0%}"]
    for job in _UNSHARED:
        yield from against(job, "float32", "OpenVINO")
    yield from against("prefill", "float32", "llama.cpp F32")
    for ours in ("float32", "bfloat16"):
        yield from against("prefill", ours, *_UNQUANTISED[1:])
    yield from against("decode", "float32", "llama.cpp F16")
    yield from against("decode", "int8", "llama.cpp Q8_0")
    for job in jobs:
        yield from against(job, "bfloat16", "float32")
    for name in ("float32", "int8"):
        yield [f"memory held in {name}", f"{report['models'][name]['held_bytes'] / 2**20:.0f} MiB"]
    rise = report["perplexity"]["int8"] / report["perplexity"]["float32"] - 1
    yield ["perplexity in int8", f"{rise:+.2%}"]
