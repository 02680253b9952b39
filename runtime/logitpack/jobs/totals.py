"""A corpus's perplexity, under each of the definitions in use."""

import math
from dataclasses import dataclass

from logitpack.jobs.rows import Request
from logitpack.jobs.task import Scored
from logitpack.jobs.tasks.scoring import perplexity


def not_a_corpus(request: Request) -> str | None:
    if request.kind not in ("choices", "preference"):
        return None
    held = "choices" if request.kind == "choices" else "two replies"
    return f"the row has {held}, which have no one perplexity; use logitpack score"


@dataclass
class Totals:
    """Sums over all rows. Words and bytes are unknown once a row is given as ids or a chat."""

    logprob: float = 0.0
    documents: int = 0
    continuations: int = 0
    skipped: int = 0
    tokens: int = 0
    words: int | None = 0
    bytes: int | None = 0

    def add(self, scored: Scored) -> None:
        self.skipped += scored.request.fault is not None
        for score, target in zip(scored.scores, scored.request.targets, strict=False):
            self.logprob += score.logprob
            self.tokens += len(score.token_ids)
            self.documents += scored.request.is_document
            self.continuations += not scored.request.is_document
            if isinstance(target, str) and self.words is not None and self.bytes is not None:
                self.words += len(target.split())
                self.bytes += len(target.encode())
            else:
                self.words = self.bytes = None

    def figures(self, window: int) -> dict[str, float | None]:
        return {
            "token_perplexity": perplexity(self.logprob, self.tokens),
            "word_perplexity": perplexity(self.logprob, self.words),
            "byte_perplexity": perplexity(self.logprob, self.bytes),
            "bits_per_byte": -self.logprob / self.bytes / math.log(2) if self.bytes else None,
            "logprob": self.logprob,
            "num_documents": self.documents,
            "num_continuations": self.continuations,
            "num_skipped": self.skipped,
            "num_tokens": self.tokens,
            "num_words": self.words,
            "num_bytes": self.bytes,
            "window": window,
            "stride": window,  # windows do not overlap
        }


# figure: (label, definition)
_LABELS = {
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


def labelled(figures: dict[str, float | None]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    optional = ("num_documents", "num_continuations", "num_skipped")
    return [
        (label, _spell(figures[name]), definition)
        for name, (label, definition) in _LABELS.items()
        if figures[name] or name not in optional
    ]


def _spell(value: float | None) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if abs(value) < 1e12 else f"{value:.4e}"
