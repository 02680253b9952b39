"""Scores as a table for a terminal."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitpack.jobs.reports import best_choice, perplexity
from logitpack.jobs.rows import Content
from logitpack.jobs.scoring import Scored

_FIGURES = ("logprob", "tokens", "perplexity")
_FIXED_WIDTH = 44  # of the figures, the notes and the gaps between columns
_PIPED_WIDTH = 120


def print_table(batches: Iterable[list[Scored]]) -> None:
    console = Console()
    if not console.is_terminal:
        console = Console(width=_PIPED_WIDTH)
    width = max((console.width - _FIXED_WIDTH) // 2, 12)
    for batch in batches:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        table.add_column("context", max_width=width)
        table.add_column("scored text", max_width=width)
        for name in _FIGURES:
            table.add_column(name, justify="right", no_wrap=True)
        table.add_column("notes", no_wrap=True)
        for scored in batch:
            for cells in _lines(scored, width):
                table.add_row(*map(Text, cells))  # as Text, so that [brackets] are not markup
        console.print(table)


def _lines(scored: Scored, width: int) -> Iterator[tuple[str, ...]]:
    request = scored.request
    if request.fault is not None:
        yield request.place, request.fault, "", "", "", "skipped"
        return
    context = _printable(request.context)
    context = context if len(context) <= width else "..." + context[3 - width :]
    best = best_choice([score.logprob for score in scored.scores])
    for index, (score, target) in enumerate(zip(scored.scores, request.targets, strict=True)):
        text = _printable(target)
        per_token = perplexity(score.logprob, len(score.token_ids))
        notes = {
            "best": request.kind == "choices" and index == best,
            "greedy": score.is_greedy and len(score.token_ids),
            "truncated": score.truncated,
        }
        yield (
            "" if index else context,
            text if len(text) <= width else text[: width - 3] + "...",
            f"{score.logprob:.3f}",
            str(len(score.token_ids)),
            ""
            if per_token is None
            else f"{per_token:.1f}"
            if per_token < 1e7
            else f"{per_token:.2e}",
            " ".join(note for note, holds in notes.items() if holds),
        )


def _printable(content: Content) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(content))
