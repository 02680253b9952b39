"""Scores as a table for a terminal."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitpack.jobs.cells import Content, is_chat
from logitpack.jobs.task import Scored
from logitpack.jobs.tasks.scoring import best_choice, perplexity

_FIGURES = ("logprob", "tokens", "perplexity")
_EXCERPT = 40  # characters
_PIPED_WIDTH = 132


def print_table(batches: Iterable[list[Scored]]) -> None:
    console = Console()
    if not console.is_terminal:
        console = Console(width=_PIPED_WIDTH)
    for batch in batches:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        table.add_column("context", overflow="fold")
        table.add_column("scored text", overflow="fold")
        for name in _FIGURES:
            table.add_column(name, justify="right", no_wrap=True)
        table.add_column("notes", no_wrap=True)
        for scored in batch:
            for cells in _lines(scored):
                table.add_row(*map(Text, cells))  # as Text, so that [brackets] are not markup
        console.print(table)


def _lines(scored: Scored) -> Iterator[tuple[str, ...]]:
    request = scored.request
    if request.fault is not None:
        yield request.place, request.fault, "", "", "", "skipped"
        return
    context = _printable(request.context)
    context = context if len(context) <= _EXCERPT else "..." + context[3 - _EXCERPT :]
    best = best_choice([score.logprob for score in scored.scores])
    for index, (score, target) in enumerate(zip(scored.scores, request.targets, strict=True)):
        text = _printable(target)
        per_token = perplexity(score.logprob, len(score.token_ids))
        notes = {
            ("chosen", "rejected")[index > 0]: request.kind == "preference",
            "best": request.kind in ("choices", "preference") and index == best,
            "greedy": score.is_greedy and len(score.token_ids),
            "truncated": score.truncated,
        }
        yield (
            "" if index else context,
            text if len(text) <= _EXCERPT else text[: _EXCERPT - 3] + "...",
            f"{score.logprob:.3f}",
            str(len(score.token_ids)),
            "" if per_token is None else format(per_token, ",.1f" if per_token < 1e6 else ".1e"),
            " ".join(note for note, holds in notes.items() if holds),
        )


def _printable(content: Content) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if not isinstance(content, str) and is_chat(content):
        content = " ".join(f"{each['role']}: {each.get('content')}" for each in content)
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(content))
