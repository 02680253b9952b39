"""The commands that measure one part."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.reports import shown
from logitpack.cli.display import print_table, readable_size
from logitpack.cli.options import LoadKeywords, load_flags

_EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base")
_RERANKERS = ("cross-encoder/ms-marco-MiniLM-L6-v2",)
_NOT_FOR_A_LAYOUT = (*options.UNSHARED, "backend", "device", "dp_degree", "cache_dir")


@load_flags(without=_NOT_FOR_A_LAYOUT)
def estimate(
    shapes: options.Shapes = None,
    *,
    load_options: LoadKeywords,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default, Llama-3-8B's shapes at degree 2."),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Distinct ones, at least.")] = 100_000,
    json: options.Json = None,
) -> None:
    """Count the work in the inf2 graphs, without a chip: useful share, and a range of times."""
    from benchmarks.parts.estimate import engine_config_of, estimate_of, requests_of
    from benchmarks.workloads.generated import SHAPES
    from logitpack.tools.estimate import Estimator

    names = options.among("shape", shapes or SHAPES, SHAPES)
    engine_config = engine_config_of(model, **load_options)
    estimator, layout = Estimator(engine_config), engine_config.layout
    found = [estimate_of(estimator, name, requests_of(name, tokens)) for name in names]
    about = {
        "model": model or "Llama-3-8B shapes",
        "dtype": str(layout.dtype).removeprefix("torch."),
        "tp_degree": layout.tp_degree,
        "buckets": ",".join(f"{size}:{rows}" for size, rows in layout.buckets),
    }
    reports.publish("estimate", about | {"workloads": list(map(asdict, found))}, json)
    heading = "ESTIMATE, not measured: {model}, {dtype}, tp_degree {tp_degree}, buckets {buckets}\n"
    typer.echo(heading.format(**about))
    rows = [
        [
            each.workload,
            *(f"{n:,}" for n in (each.tokens_asked, each.tokens_distinct, each.forwards)),
            f"{each.tokens_padded / (each.tokens_padded + each.tokens_distinct):.1%}",
            f"{each.useful_share:.1%}",
            f"{each.seconds.total:.2f} to {each.slow_seconds.total:.2f}",
            f"{each.tokens_asked / each.slow_seconds.total:,.0f} to "
            f"{each.tokens_asked / each.seconds.total:,.0f}",
        ]
        for each in found
    ]
    counts = ["tokens asked", "distinct", "forwards", "padding"]
    print_table(["workload"], [*counts, "useful share", "seconds", "tokens/s"], rows)
    typer.echo("\nThe ranges span AWS's peak rates and users' slowest: see docs/planning.md.")


def padding(
    documents: Annotated[Path, typer.Argument(exists=True, help="As for `encoders`.")],
    embedder: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    reranker: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Passages, drawn at random.")] = None,
    json: options.Json = None,
) -> None:
    """Count encoders' useful share on an inf2.xlarge, beside that of padding each input to 512."""
    from benchmarks.parts.estimate import passage_estimates
    from benchmarks.workloads.passages import read_passages

    passages = read_passages(documents, limit)
    embedders, rerankers = (
        (embedder, reranker) if embedder or reranker else (_EMBEDDERS, _RERANKERS)
    )
    jobs = [("embed", name) for name in embedders or ()]
    jobs += [("rerank", name) for name in rerankers or ()]
    found, rows = [], []
    for job, name in jobs:
        packed, padded = passage_estimates(name, passages, reranks=job == "rerank")
        found.append(
            {"job": job, "model": name, "packed": asdict(packed), "padded": asdict(padded)}
        )
        tokens, slots = packed.tokens_asked, packed.tokens_distinct + packed.tokens_padded
        rows.append(
            [
                job,
                name,
                f"{tokens:,}",
                f"{packed.tokens_padded / slots:.1%}",
                *(f"{each.useful_share:.1%}" for each in (packed, padded)),
                f"{tokens / packed.slow_seconds.total:,.0f} to "
                f"{tokens / packed.seconds.total:,.0f}",
            ]
        )
    reports.publish("padding", {"passages": len(passages), "jobs": found}, json)
    typer.echo(f"ESTIMATE, not measured: {len(passages):,} passages on an inf2.xlarge\n")
    figures = ["tokens", "empty slots", "useful share", "if padded to 512", "tokens/s"]
    print_table(["job", "model"], figures, rows)


def scheduler(
    shapes: options.Shapes = None,
    tokens: Annotated[str, typer.Option(metavar="N,...")] = "10_000_000,100_000_000",
    repeats: options.Repeats = 3,
    json: options.Json = None,
) -> None:
    """Time planning and measure its memory, by default on like_hellaswag."""
    from benchmarks.parts.scheduler import measure
    from benchmarks.workloads.generated import SHAPES

    names = options.among("shape", shapes or ["like_hellaswag"], SHAPES)
    sizes = options.numbers("--tokens", tokens)
    found = [measure(name, size, repeats) for name in names for size in sizes]
    reports.publish("scheduler", {"plans": list(map(asdict, found))}, json)
    rows = [
        [
            each.workload,
            *(f"{n:,}" for n in (each.tokens, each.distinct)),
            f"{each.seconds.median:.2f}",
            shown(each.seconds.spread, ".0%"),
            f"{each.seconds.median / each.tokens * 1e9:.0f}",
            f"{each.system_seconds / each.tokens * 1e9:.0f}",
            readable_size(each.added_bytes),
            f"{each.added_bytes / each.tokens:.1f}",
        ]
        for each in found
    ]
    times, memory = (
        ["seconds", "spread", "ns/token", "in the kernel"],
        ["added memory", "bytes/token"],
    )
    print_table(["workload"], ["tokens", "distinct", *times, *memory], rows)


@load_flags(without=_NOT_FOR_A_LAYOUT)
def host(
    workloads: options.Workloads = None,
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    limit: options.Limit = None,
    include_path: options.IncludePath = None,
    repeats: options.Repeats = 9,
    pack_ms: Annotated[float, typer.Option(min=0, help="The slow chip's time; 0 for none.")] = 50,
    json: options.Json = None,
) -> None:
    """Time text to scores around a chip that takes no time, by default on like_hellaswag.

    Then find how busy the host keeps a chip that is slow.
    """
    from benchmarks.parts.host import SleepingDevice, idle_model, measure
    from benchmarks.workloads.sources import find

    names = workloads or ["like_hellaswag"]
    chosen = [each for name in names for each in find(name, limit, include_path)]
    device = SleepingDevice()
    with idle_model(model, device, **load_options) as idle:
        found = [measure(idle, workload, repeats, device, pack_ms / 1000) for workload in chosen]
        reports.publish("host", {"model": idle.info, "workloads": list(map(asdict, found))}, json)
    rows = [
        [
            each.workload,
            *(f"{n:,}" for n in (each.tokens_asked, each.forwards)),
            f"{each.seconds.median:.3f}",
            shown(each.seconds.spread, ".0%"),
            f"{each.tokens_per_second:,.0f}",
            shown(each.device_busy, ".1%"),
        ]
        for each in found
    ]
    figures = ["seconds", "spread", "tokens/s", f"busy at {pack_ms:g} ms a pack"]
    print_table(["workload"], ["tokens asked", "forwards", *figures], rows)


def sampling(repeats: options.Repeats = 50, json: options.Json = None) -> None:
    """Time the host's part of a decode step of 32 sequences, with Llama-3-8B's shapes."""
    from benchmarks.parts.sampling import SETTINGS, measure

    found = [measure(name, repeats) for name in SETTINGS]
    reports.publish("sampling", {"steps": list(map(asdict, found))}, json)
    rows = [
        [each.setting, f"{1000 * each.seconds.median:.1f}", f"{each.bytes_to_host:,.0f}"]
        for each in found
    ]
    print_table(["sampling"], ["host ms a step", "mean bytes to the host"], rows)


@load_flags(without=options.UNSHARED)
def startup(
    *,
    load_options: LoadKeywords,
    model: options.Model = options.MODEL,
    repeats: options.Repeats = 3,
    hf: Annotated[bool, typer.Option(help="Time a first score in lm-eval's hf too.")] = True,
    json: options.Json = None,
) -> None:
    """Time a new process that gives one score, beside `import torch` and hf."""
    from benchmarks.parts.startup import measure

    report = reports.publish("startup", measure(model, load_options, repeats, hf), json)
    rows = []
    for name, seconds in report["seconds"].items():
        ratios = report["over_import_torch"][name]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, f"{seconds['median']:.2f}", shown(seconds["spread"], ".0%"), ratio])
    print_table(["a new process"], ["seconds", "spread", "over import torch"], rows)
    for name, reason in report["absent"].items():
        typer.echo(f"{name} is absent: {reason}")
