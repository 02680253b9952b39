"""Plain tables that read the same in a terminal, a pipe and a log."""

from collections.abc import Sequence

import typer


def print_table(
    words: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    """`words` head the first columns, aligned left, and `figures` the rest, aligned right."""
    lines = [(*words, *figures), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<" * len(words) + ">" * len(figures)
    for line in lines:
        cells = zip(line, sides, widths, strict=True)
        typer.echo("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def print_figures(lines: Sequence[tuple[str, str, str]]) -> None:
    """Each line is a label, a value and its definition."""
    left, middle = (max(len(line[index]) for line in lines) for index in (0, 1))
    for label, value, definition in lines:
        typer.echo(f"{label:<{left}}  {value:>{middle}}  {definition}".rstrip())


def readable_size(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {' KMG'[power]}iB"
