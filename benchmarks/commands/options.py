"""Flags that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from logitpack.errors import InputError

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Flags of `load` that the peers could not follow.
UNSHARED = ("revision", "tokenizer", "adapter", "add_bos")


def writable(path: Path | None) -> Path | None:
    """Find out now, and not after the measurements."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file")
    return path


def numbers(flag: str, text: str) -> tuple[int, ...]:
    parts = [part.strip().replace("_", "") for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise InputError(f"{flag} takes whole numbers above 0, such as 8,16, not {text!r}")
    return tuple(dict.fromkeys(map(int, parts)))


def among(what: str, given: Iterable[str], known: Iterable[str]) -> list[str]:
    names, choices = list(dict.fromkeys(given)), list(known)
    if unknown := [name for name in names if name not in choices]:
        raise InputError(f"there is no {what} {unknown[0]!r}; choose from {', '.join(choices)}")
    return names


Model = Annotated[str, typer.Option(metavar="NAME", help="A hub id or a folder.")]
Workloads = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[WORKLOAD]...",
        help="Request files, lm-eval tasks, or generated ones: like_hellaswag, like_arc_10shot, "
        "like_mmlu_5shot, like_winogrande, like_lambada, like_wikitext, like_gsm8k.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SHAPE]...", help="Generated workloads, such as like_hellaswag."),
]
Limit = Annotated[
    int | None,
    typer.Option(min=1, help="Rows of a file, documents of a task, or questions to generate."),
]
IncludePath = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="A folder of lm-eval tasks.")
]
Repeats = Annotated[int, typer.Option(min=1, help="Timed runs.")]
Json = Annotated[Path | None, typer.Option(callback=writable, help="Write all figures here.")]
