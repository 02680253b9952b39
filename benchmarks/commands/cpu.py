"""The commands that measure the CPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks import reports
from benchmarks.commands import options
from benchmarks.commands.races import Threads
from benchmarks.cpu.table import print_cpu, print_gguf
from logitpack.errors import Error, InputError

_CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_MOST_SEQUENCES = 32

Model = Annotated[
    str, typer.Option(metavar="NAME", help="A hub id, a path, or a kind that `draw` makes.")
]
Jobs = Annotated[str, typer.Option(help="Those to run, with commas between them.")]
Folder = Annotated[
    Path | None,
    typer.Option(
        file_okay=False, help="Keeps the files that are made, by the model's name, for later runs."
    ),
]


def cpu(
    model: Model = options.MODEL,
    jobs: Jobs = "passages,documents,decode",
    beside: Annotated[
        str, typer.Option(help="What runs beside our float32, or none.")
    ] = "bfloat16,int8,openvino",
    length: Annotated[
        int, typer.Option(min=8, help="A document has up to twice this. All jobs grow with it.")
    ] = 512,
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="For int8's perplexity; else our changelog."
        ),
    ] = None,
    folder: Folder = None,
    repeats: options.Repeats = 5,
    threads: Threads = None,
    json: options.Json = None,
) -> None:
    """Time float32 beside the processor's peak, our bfloat16 and int8, and OpenVINO."""
    from benchmarks.cpu.measure import measure
    from benchmarks.cpu.runner import SHORT_PROMPT, Generation, Job, Scoring

    known: dict[str, Job] = {
        "passages": Scoring.unshared("like_lambada", max(length // 20, 1), length),
        "documents": Scoring.unshared("like_wikitext", 2, 2 * length),
        "decode": Generation.unshared(1, SHORT_PROMPT, length // 8),
    }
    work = {name: known[name] for name in options.among("job", jobs.split(","), known)}
    names = [] if beside == "none" else beside.split(",")
    others = options.among("runtime", names, ("bfloat16", "int8", "openvino"))
    prose = (text or _CHANGELOG).read_text("utf-8-sig")
    with _working_in(folder) as place:
        figures = measure(_checkpoint(model, place), others, work, prose, length, repeats, threads)
    print_cpu(reports.publish("cpu", {"model": model} | figures, json))
    _require_agreement(figures)


def gguf(
    model: Model = options.MODEL,
    formats: Annotated[
        str, typer.Option(help="Those to convert it to, unless it is a GGUF file.")
    ] = "F16,Q8_0,Q4_0,Q4_K_M",
    jobs: Jobs = "prefill,decode,long,batch",
    length: Annotated[int, typer.Option(min=2, help="Of the prefill, in tokens.")] = 512,
    context: Annotated[
        int, typer.Option(min=2, help="The tokens after which `long` decodes.")
    ] = 6000,
    sequences: Annotated[
        str, typer.Option(help="How many `batch` decodes at once, such as 2,8,32.")
    ] = "16",
    busy: Annotated[
        bool, typer.Option("--busy", help="Also time each job while a program takes one core.")
    ] = False,
    dtype: Annotated[str, typer.Option(help="For logitpack.")] = "float32",
    seconds: Annotated[float, typer.Option(min=0, help="Of a timed run of decoding.")] = 0.3,
    folder: Folder = None,
    repeats: options.Repeats = 5,
    threads: Threads = None,
    json: options.Json = None,
) -> None:
    """Time prefill and decoding beside llama.cpp, with both reading the same GGUF files."""
    from benchmarks.contenders.contender import Absent
    from benchmarks.cpu.against_llama_cpp import FEWEST_STEPS, Settings, measure
    from benchmarks.cpu.gguf_files import FORMATS, gguf_file
    from benchmarks.cpu.llama_cpp import library
    from benchmarks.cpu.runner import SHORT_PROMPT, Generation

    counts = options.numbers("--sequences", sequences)
    if max(counts) > _MOST_SEQUENCES:
        raise InputError(f"--sequences goes up to {_MOST_SEQUENCES}, not {max(counts)}")
    shapes = {
        "prefill": {"prefill": (1, length, 0)},
        "decode": {"decode": (1, SHORT_PROMPT, FEWEST_STEPS)},
        "long": {f"after {context:,}": (1, context, FEWEST_STEPS)},
        "batch": {f"{n} sequences": (n, SHORT_PROMPT, FEWEST_STEPS) for n in counts},
    }
    work = {
        name: Generation.unshared(*shape)
        for job in options.among("job", jobs.split(","), shapes)
        for name, shape in shapes[job].items()
    }
    kinds = options.among("format", formats.split(","), FORMATS)
    try:
        library()
    except Absent as reason:
        raise InputError(f"{reason}; install llama-cpp-python") from None
    with _working_in(folder) as place:
        if model.endswith(".gguf"):
            files, loading = {Path(model).stem: Path(model)}, {"dtype": dtype}
        else:
            checkpoint = _checkpoint(model, place)
            files = {kind: gguf_file(checkpoint, kind, place) for kind in kinds}
            loading = {"dtype": dtype, "tokenizer": checkpoint}  # So we also make the text.
        figures = measure(files, Settings(work, seconds, repeats, busy, threads, loading, place))
    print_gguf(reports.publish("gguf", {"model": model} | figures, json))
    _require_agreement(figures)


def rounding(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Plain text to score.")],
    model: options.Model = options.MODEL,
    formats: Annotated[str, typer.Option(help="llama.cpp's, to compare with.")] = "Q4_K_M,Q4_0",
    windows: Annotated[int, typer.Option(min=2, help="They are spread over the text.")] = 16,
    length: Annotated[int, typer.Option(min=2, help="Of a window, in tokens.")] = 512,
    folder: Folder = None,
    json: options.Json = None,
) -> None:
    """Measure the size, the perplexity and the KL divergence of our int4 and of GGUF's formats."""
    from benchmarks.contenders.contender import Absent
    from benchmarks.cpu.gguf_files import FORMATS, gguf_file
    from benchmarks.cpu.rounding import measure, print_rounding

    kinds = options.among("format", formats.split(","), FORMATS)
    with _working_in(folder) as place:
        try:
            files = {kind: gguf_file(model, kind, place) for kind in kinds}
        except Absent as reason:
            raise InputError(f"{reason}; install llama-cpp-python") from None
        figures = measure(model, files, text.read_text("utf-8-sig"), windows, length)
    print_rounding(reports.publish("rounding", {"model": model} | figures, json))


@contextmanager
def _working_in(folder: Path | None) -> Iterator[Path]:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    else:
        with TemporaryDirectory() as temporary:
            yield Path(temporary)


def _checkpoint(model: str, folder: Path) -> str:
    """A random model is drawn into `folder`, unless it is there already."""
    from benchmarks.random_models import KINDS, save

    if model not in KINDS or Path(model).exists():
        return model
    if not (folder / model).exists():
        with TemporaryDirectory(dir=folder) as unfinished:
            save(model, Path(unfinished, model), options.MODEL)
            Path(unfinished, model).replace(folder / model)
    return str(folder / model)


def _require_agreement(figures: reports.Report) -> None:
    if not all(row["agrees"] for row in figures["rows"]):
        raise Error("some answers differ by too much, so those rows have no speed-up")
