"""What commands print for a person to read: tables, progress, totals and scores."""

import logging
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import typer

from logitpack.errors import InputError
from logitpack.text.cells import shorten
from logitpack.text.chat import Chat, Content

if TYPE_CHECKING:
    from logitpack.jobs.rows import Example, Fields
    from logitpack.jobs.tasks import Scored
    from logitpack.model import Model

_NEVER_WRAPS = 10_000  # At this width, a table looks the same in a terminal, a pipe and a log.
_PIPED_WIDTH = 132  # The table of scores has this width where there is no terminal.
_EXCERPT = 40  # It shows this many characters of a text.
_LOG_SECONDS = 60  # Without a terminal for a bar, progress is logged this often.

# Each total of `perplexity` has a label and a definition.
_TOTALS = {
    "token_perplexity": ("token perplexity", "exp(-log-likelihood / tokens)"),
    "word_perplexity": ("word perplexity", "exp(-log-likelihood / words)"),
    "byte_perplexity": ("byte perplexity", "exp(-log-likelihood / bytes)"),
    "bits_per_byte": ("bits per byte", "log2(byte perplexity)"),
    "logprob": ("log-likelihood", "in nats, summed over all rows"),
    "num_documents": ("documents", "each scored by itself, from its first token"),
    "num_continuations": ("continuations", "each scored after its context, which is not counted"),
    "num_skipped": ("skipped rows", "in none of the totals"),
    "num_tokens": ("tokens", "of this model's tokenizer, each scored once"),
    "num_words": ("words", "split at white space"),
    "num_bytes": ("bytes", "in UTF-8"),
    "window": ("window", "the most tokens that the model sees at once"),
    "stride": ("stride", "the tokens scored in each window of a long document"),
}
# Each total of `compare` has a label, a unit and a definition.
_DIFFERENCES = {
    "mean_kl": ("mean KL", "", "in nats, from base to other, over the whole vocabulary"),
    "same_top": ("same top token", "%", "how often both have the same first choice"),
    "base_perplexity": ("base perplexity", "", "per token"),
    "other_perplexity": ("other perplexity", "", "per token"),
    "perplexity_change": ("perplexity change", "", "other - base"),
    "perplexity_ratio": ("perplexity ratio", "", "other / base"),
    "mean_delta_p": ("mean delta p", "%", "the change in the probability of the true token"),
    "rms_delta_p": ("RMS delta p", "%", "its root mean square"),
}

logger = logging.getLogger("logitpack")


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


class Progress:
    """One bar for a whole job. The time left is estimated from the mean speed of this run."""

    def __init__(self, total: int | None, done: int = 0, unit: str = "rows") -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TimeElapsedColumn
        from rich.progress import Progress as Bar

        self._total = total
        self._unit = unit
        self._earlier = done
        self._done = float(done)
        self._started = self._shown = time.monotonic()
        console = Console(stderr=True)
        columns = BarColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Bar(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar.disable = not console.is_terminal
        self._task = self._bar.add_task(self._describe(), total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        self.__exit__()
        yield
        self._bar.start()

    def advance(self, count: float) -> None:
        self._done += count
        if time.monotonic() - self._shown >= (_LOG_SECONDS if self._bar.disable else 0.1):
            self._shown = time.monotonic()
            self._bar.update(self._task, completed=self._done, description=self._describe())
            if self._bar.disable:
                logger.info(self._describe())

    def _describe(self) -> str:
        if self._total is None:
            return f"{self._done:,.0f} {self._unit}"
        text = f"{self._done:,.0f} of {self._total:,} {self._unit}"
        if self._done <= self._earlier:
            return text
        each = (time.monotonic() - self._started) / (self._done - self._earlier)
        return f"{text}, {timedelta(seconds=round(each * max(self._total - self._done, 0)))} left"


def summarise(backend: str, requests: int, asked: int, computed: int, seconds: float) -> None:
    logger.info(
        f"{counted(requests, 'request')}, {counted(asked, 'token')} asked, {computed:,} computed; "
        f"{seconds:.1f} s, {computed / seconds:,.0f} computed tokens/s on the {backend} back end"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def labelled_totals(figures: dict[str, float | None]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    optional = ("num_documents", "num_continuations", "num_skipped")
    prefix = "pseudo-" if figures.get("is_pseudo") else ""
    named = partial(re.compile("perplexity|log-likelihood").sub, prefix + r"\g<0>")
    return [
        (named(label), _spell(figures[name]), named(definition))
        for name, (label, definition) in _TOTALS.items()
        if figures[name] or name not in optional
    ]


def _spell(value: float | None) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if abs(value) < 1e12 else f"{value:.4e}"


def labelled_differences(figures: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    lines = []
    for name, (label, unit, definition) in _DIFFERENCES.items():
        scale = 100 if unit == "%" else 1
        value, error = figures[name], figures[f"{name}_stderr"]
        spread = f" +/- {error * scale:.2g}" if error is not None and math.isfinite(error) else ""
        shown = "n/a" if value is None else f"{value * scale:.5g}{spread}{unit}"
        lines.append((label, shown, definition))
    for name in ("median", "p90", "p99", "p99.9", "max"):
        lines.append((f"{name} KL", f"{figures['kl_percentiles'][name]:.3g}", ""))
    errors = "+/- is one standard error, from resampling whole rows"
    if figures["mean_kl_stderr"] is None:
        errors = "one row gives no standard errors; split the text into rows to get them"
    lines.append(("tokens", str(figures["num_tokens"]), errors))
    if figures["num_questions"]:
        covered = "perplexity and delta p leave out choices, labels and pairs of replies"
        lines.append(("true tokens", str(figures["num_true_tokens"]), covered))
        rows = ", ".join(str(flip["row"]) for flip in figures["flips"][:10])
        if figures["num_flipped"] > 10:
            rows += ", ..."
        where = f"in rows {rows}" if rows else ""
        count = f"{figures['num_flipped']} of {figures['num_questions']}"
        lines.append(("flipped answers", count, where))
    if figures["num_skipped"]:
        lines.append(("skipped rows", str(figures["num_skipped"]), "in none of the totals"))
    return lines


def print_scores(batch: list[tuple["Scored", "Fields"]], model: "Model") -> None:
    """The table of `score --table`, with a line for each text that was scored."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if model.labels and any("logprob" not in each for _, each in batch if "error" not in each):
        raise InputError("--table shows log-probabilities, which a classifier lacks; omit it")
    console = Console() if Console().is_terminal else Console(width=_PIPED_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("context", overflow="fold")
    table.add_column("scored text", overflow="fold")
    for name in ("logprob", "tokens", "pseudo-perplexity" if model.is_encoder else "perplexity"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("notes", no_wrap=True)
    for scored, result in batch:
        for cells in _score_lines(scored.example, result):
            table.add_row(*map(Text, cells))  # As `Text`, [brackets] are not markup.
    console.print(table)


def _score_lines(example: "Example", result: "Fields") -> Iterator[tuple[str, ...]]:
    if example.fault is not None:
        yield example.place, example.fault, "", "", "", "skipped"
        return
    context = _printable(example.context)
    context = context if len(context) <= _EXCERPT else "..." + context[3 - _EXCERPT :]
    scores, best = [result], None
    if example.kind == "preference":
        scores = [result["chosen"], result["rejected"]]
        best = scores[1] if result["margin"] < 0 else scores[0]
    elif example.kind == "choices":
        scores, best = list(filter(None, result["choices"])), result["choices"][result["best"]]
    for index, (score, target) in enumerate(zip(scores, example.targets, strict=True)):
        per_token = score["perplexity"]
        notes = {
            "chosen" if index == 0 else "rejected": example.kind == "preference",
            "best": score is best,
            "greedy": score["is_greedy"] and score["num_tokens"],
            "truncated": score["truncated"],
        }
        yield (
            "" if index else context,
            shorten(_printable(target), _EXCERPT),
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
