"""Tables for people to read. They look the same in a terminal, a pipe and a log."""

from collections.abc import Iterable, Sequence

import typer

_NEVER_WRAPS = 10_000  # columns


def print_table(
    words: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    """`words` head the first columns, aligned left, and `figures` the rest, aligned right."""
    _draw("<" * len(words) + ">" * len(figures), [(*words, *figures), *rows])


def print_figures(lines: Sequence[tuple[str, str, str]]) -> None:
    """Each line is a label, a value and its definition."""
    _draw("<><", lines)


def _draw(sides: str, lines: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="left" if side == "<" else "right") for side in sides)
    table, console = Table.grid(*columns, padding=(0, 2)), Console(width=_NEVER_WRAPS)
    for line in lines:
        table.add_row(*map(Text, line))  # As `Text`, [brackets] are not markup.
    for segments in console.render_lines(table, pad=False):
        typer.echo("".join(segment.text for segment in segments).rstrip())


def readable_size(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {' KMG'[power]}iB"
