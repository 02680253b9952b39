"""Labels and defines the totals of `perplexity` and `compare`, for a person to read."""

import math
from typing import Any

# figure: (label, definition)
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


def labelled_totals(figures: dict[str, float | None]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    optional = ("num_documents", "num_continuations", "num_skipped")
    return [
        (label, _spell(figures[name]), definition)
        for name, (label, definition) in _TOTALS.items()
        if figures[name] or name not in optional
    ]


def _spell(value: float | None) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if abs(value) < 1e12 else f"{value:.4e}"


# figure: (label, whether it is shown as a percentage, definition)
_DIFFERENCES = {
    "mean_kl": ("mean KL", False, "in nats, from base to other, over the whole vocabulary"),
    "same_top": ("same top token", True, "how often both have the same first choice"),
    "base_perplexity": ("base perplexity", False, "per token"),
    "other_perplexity": ("other perplexity", False, "per token"),
    "perplexity_change": ("perplexity change", False, "other - base"),
    "perplexity_ratio": ("perplexity ratio", False, "other / base"),
    "mean_delta_p": ("mean delta p", True, "the change in the probability of the true token"),
    "rms_delta_p": ("RMS delta p", True, "its root mean square"),
}


def labelled_differences(figures: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    lines = []
    for name, (label, is_percentage, definition) in _DIFFERENCES.items():
        scale, unit = (100, "%") if is_percentage else (1, "")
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
        where = f"in rows {rows}{', ...' * (figures['num_flipped'] > 10)}" if rows else ""
        count = f"{figures['num_flipped']} of {figures['num_questions']}"
        lines.append(("flipped answers", count, where))
    if figures["num_skipped"]:
        lines.append(("skipped rows", str(figures["num_skipped"]), "in none of the totals"))
    return lines
