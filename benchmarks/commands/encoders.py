"""The command that times embedding and reranking."""

import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.commands.races import Threads
from benchmarks.cpu.table import print_encoders
from benchmarks.workloads.passages import read_passages
from logitpack.errors import Error, InputError

Environment = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="A virtual environment that has this back end."),
]


def encoders(
    documents: Annotated[
        Path,
        typer.Argument(
            exists=True,
            help="Text, JSON Lines with `text` or `page`, or a folder of such files. Each line is "
            "a passage, and the headings above it are its query.",
        ),
    ],
    embedder: options.Model = "sentence-transformers/all-MiniLM-L6-v2",
    reranker: options.Model = "cross-encoder/ms-marco-MiniLM-L6-v2",
    jobs: Annotated[str, typer.Option(help="With commas between them.")] = "embed,rerank",
    beside: Annotated[
        str, typer.Option(help="The back ends of sentence-transformers to run.")
    ] = "torch,onnx,openvino",
    onnx_env: Environment = None,
    openvino_env: Environment = None,
    limit: Annotated[int, typer.Option(min=1, help="Passages, drawn at random.")] = 256,
    batch_sizes: Annotated[str, typer.Option(help="Those that a peer tries.")] = "1,2,4,8,16,32,64",
    repeats: options.Repeats = 3,
    threads: Threads = None,
    json: options.Json = None,
) -> None:
    """Time embedding and reranking in float32 on a CPU, beside sentence-transformers."""
    from benchmarks.encoders.contenders import PEERS, Inputs, Task
    from benchmarks.encoders.measure import measure

    passages, sizes = read_passages(documents, limit), options.numbers("--batch-sizes", batch_sizes)
    known: dict[Task, tuple[str, Inputs]] = {
        "embed": (embedder, [passage.text for passage in passages]),
        "rerank": (reranker, [(passage.query, passage.text) for passage in passages]),
    }
    tasks = options.among("job", jobs.split(","), known)
    packages = {"onnx": _packages(onnx_env), "openvino": _packages(openvino_env)}
    names = options.among("back end", beside.split(","), PEERS)
    peers = {name: packages.get(name) for name in names}
    figures = {
        task: measure(task, model, inputs, peers, sizes, repeats, threads)
        for task, (model, inputs) in known.items()
        if task in tasks
    }
    print_encoders(reports.publish("encoders", {"jobs": figures}, json))
    if not all(row["agrees"] for job in figures.values() for row in job["rows"]):
        raise Error("some answers differ by too much, so those rows have no speed-up")


def _packages(environment: Path | None) -> Path | None:
    if environment is None:
        return None
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment.resolve())}))
    if not packages.is_dir():
        raise InputError(f"{packages} is missing; make {environment} with this Python's venv")
    return packages
