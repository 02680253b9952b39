"""The reports of `cpu`, `gguf` and `encoders`, as text."""

import statistics
from typing import Any

import typer

from benchmarks.reports import Report
from logitpack.cli.display import print_table

Row = dict[str, Any]


def print_cpu(report: Report) -> None:
    models = report["models"]
    _print_heading(report, models["float32"])
    rows = [
        [
            row["job"],
            row["runtime"],
            f"{row['tokens_per_second']['median']:,.0f}",
            "" if row["runtime"] == "float32" else _speed_up(row),
            _share(row),
            f"{row['gap']:.0e}" if row["gap"] else "",
        ]
        for row in report["rows"]
    ]
    print_table(["job", "runtime"], ["tokens/s", "speed-up (range)", "of peak", "gap"], rows)
    typer.echo("\nA speed-up is that of our type over float32, or of our float32 over a peer.")
    held = (f"{own['held_bytes'] / 2**20:,.0f} MiB in {name}" for name, own in models.items())
    typer.echo(f"The model holds {', '.join(held)}.")
    if perplexity := report["perplexity"]:
        typer.echo(f"Perplexity in int8: {perplexity['int8'] / perplexity['float32'] - 1:+.2%}")
    for name, reason in report["absent"].items():
        typer.echo(f"{name} is absent: {reason}")


def print_gguf(report: Report) -> None:
    infos = next(iter(report["formats"].values()))
    peer = infos["llama.cpp"]
    _print_heading(report, infos["logitpack"], f"llama.cpp: {' '.join(peer['features'])}\n")
    rows = [
        [
            row["format"],
            f"{row['job']}, busy" if row["busy"] else row["job"],
            *(f"{own['tokens_per_second']['median']:,.1f}" for own in row["sides"].values()),
            _speed_up(row),
            *(_share(own) for own in row["sides"].values()),
            f"{row['gap']:.0e}",
            "yes" if row["setting"]["flash_attention"] else "no",
        ]
        for row in report["rows"]
    ]
    figures = ["ours", "llama.cpp", "speed-up (range)", "our share", "its share", "gap", "flash"]
    print_table(["format", "job"], figures, rows)
    typer.echo(
        "\nRates are tokens a second. A share is of the float32 peak for prefill, and of the"
    )
    typer.echo("memory's bandwidth for decoding. The gap between the answers is in nats a token.")


def print_encoders(report: Report) -> None:
    rows = []
    for name, job in report["jobs"].items():
        size = f"{job['inputs']:,} inputs of {job['tokens']:,} tokens"
        typer.echo(f"{name}: {job['model']}, {size}")
        for row in job["rows"]:
            setting = row["setting"] or {}
            rows.append(
                [
                    name,
                    f"{row['runtime']} {setting.get('graph', '')}".strip(),
                    str(setting.get("batch_size", "")),
                    f"{row['inputs_per_second']['median']:,.1f}",
                    f"{row['tokens_per_second']['median']:,.0f}",
                    _speed_up(row) if setting else "",
                    f"{row['gap']:.0e}" if setting else "",
                ]
            )
    ours = job["rows"][0]["info"]
    typer.echo(
        f"{report['machine']['cpu']}, {ours['threads']} threads. logitpack: {ours['device']}\n"
    )
    figures = ["batch", "inputs/s", "tokens/s", "speed-up (range)", "gap"]
    print_table(["job", "runtime"], figures, rows)
    typer.echo("\nA speed-up is logitpack's over that back end of sentence-transformers.")
    typer.echo("The gap is the largest difference between their values.")
    for name, reason in job["absent"].items():
        typer.echo(f"{name} is absent: {reason}")


def _print_heading(report: Report, ours: dict[str, Any], peer: str = "") -> None:
    limits = [f"{ours['threads']} threads"]
    if peak := _median(report, "peak_flops_per_second"):
        limits.append(f"peak {peak / 1e9:,.0f} GFLOPS")
    if bandwidth := _median(report, "memory_bytes_per_second"):
        limits.append(f"memory read at {bandwidth / 1e9:.1f} GB/s")
    typer.echo(f"{report['model']} on {report['machine']['cpu']}: {', '.join(limits)}")
    own = f"{ours['device']}, {ours['dtype']}; PyTorch uses {ours['pytorch_instructions']}"
    typer.echo(f"logitpack: {own}\n{peer}")


def _speed_up(row: Row) -> str:
    if not row["agrees"]:
        return "answers differ"
    return "{median:.2f}x ({least:.2f}-{most:.2f})".format_map(row["speed_up"])


def _median(report: Report, limit: str) -> float | None:
    readings = [each for row in report["rows"] for each in row.get(limit, [])]
    return statistics.median(readings) if readings else None


def _share(figures: Row) -> str:
    share = figures.get("share")
    return "{median:.0%} ({least:.0%}-{most:.0%})".format_map(share) if share else ""
