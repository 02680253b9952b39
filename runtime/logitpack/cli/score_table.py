"""The table of `logitpack score --table`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitpack.errors import InputError
from logitpack.jobs.rows import Fields, Request
from logitpack.jobs.tasks import Scored
from logitpack.text.chat import Chat, Content

if TYPE_CHECKING:
    from logitpack.model import Model

_FIGURES = ("logprob", "tokens", "perplexity")
_EXCERPT = 40  # characters
_PIPED_WIDTH = 132


def print_scores(batch: list[tuple[Scored, Fields]], model: Model) -> None:
    if model.labels:
        raise InputError("--table shows log-probabilities, which a classifier lacks; omit it")
    console = Console() if Console().is_terminal else Console(width=_PIPED_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("context", overflow="fold")
    table.add_column("scored text", overflow="fold")
    for name in _FIGURES:
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("notes", no_wrap=True)
    for scored, result in batch:
        for cells in _lines(scored.request, result):
            table.add_row(*map(Text, cells))  # as Text, so that [brackets] are not markup
    console.print(table)


def _lines(request: Request, result: Fields) -> Iterator[tuple[str, ...]]:
    if request.fault is not None:
        yield request.place, request.fault, "", "", "", "skipped"
        return
    context = _printable(request.context)
    context = context if len(context) <= _EXCERPT else "..." + context[3 - _EXCERPT :]
    scores, best = [result], None
    if request.kind == "preference":
        scores = [result["chosen"], result["rejected"]]
        best = scores[1] if result["margin"] < 0 else scores[0]
    elif request.kind == "choices":
        scores, best = list(filter(None, result["choices"])), result["choices"][result["best"]]
    for index, (score, target) in enumerate(zip(scores, request.targets, strict=True)):
        text, per_token = _printable(target), score["perplexity"]
        notes = {
            ("chosen", "rejected")[index > 0]: request.kind == "preference",
            "best": score is best,
            "greedy": score["is_greedy"] and score["num_tokens"],
            "truncated": score["truncated"],
        }
        yield (
            "" if index else context,
            text if len(text) <= _EXCERPT else text[: _EXCERPT - 3] + "...",
            f"{score['logprob']:.3f}",
            str(score["num_tokens"]),
            "" if per_token is None else format(per_token, ",.1f" if per_token < 1e6 else ".1e"),
            " ".join(note for note, holds in notes.items() if holds),
        )


def _printable(content: Content) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if isinstance(content, Chat):
        content = " ".join(f"{each['role']}: {each.get('content')}" for each in content.messages)
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(content))
