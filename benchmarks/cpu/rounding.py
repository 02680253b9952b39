"""What our int4 costs a model, beside llama.cpp's formats.

logitpack scores every form, so only the weights differ.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import typer

import logitpack
from benchmarks.contenders.contender import peer_module
from benchmarks.reports import Report, shown
from logitpack.checkpoints import checkpoint
from logitpack.checkpoints.saved import SavedModel, read_model
from logitpack.cli.display import print_table
from logitpack.errors import InputError
from logitpack.families import describe
from logitpack.layers.quantization import HEAD, QuantizedMatrix, Tied, Values
from logitpack.layers.transformer import Transformer


class Form(NamedTuple):
    name: str
    model: logitpack.Model
    size: int | None = None  # The weights' bytes.
    seconds: float | None = None  # To read and round a billion weights.


def measure(
    name: str, files: Mapping[str, Path], text: str, count: int, length: int
) -> dict[str, Any]:
    """`count` windows of `length` tokens are spread evenly over the text."""
    with ExitStack() as stack:
        exact = stack.enter_context(logitpack.load(name, dtype="float32", max_length=length))
        ids = exact.tokenizer(text, verbose=False)["input_ids"]
        if len(ids) < count * length:
            raise InputError(f"the text has only {len(ids)} tokens; lower --windows or --length")
        forms = [Form("float32", exact)]
        for form in _rounded_forms(name, files, length):
            stack.enter_context(form.model)
            forms.append(form)
        starts = np.linspace(0, len(ids) - length, count).astype(int)
        # It is [windows, forms, 2], for each window's mean loss and mean KL divergence.
        found = np.array([_scores(forms, ids[start : start + length]) for start in starts])
    means, errors = found.mean(0), found.std(0, ddof=1) / count**0.5
    rows = [
        {"weights": form.name, "bytes": form.size, "seconds_per_billion": form.seconds}
        | {"perplexity": float(np.exp(loss)), "kl": float(kl), "kl_stderr": float(kl_error)}
        for form, (loss, kl), (_, kl_error) in zip(forms, means, errors, strict=True)
    ]
    return {"tokens": count * (length - 1), "threads": torch.get_num_threads(), "rows": rows}


def print_rounding(report: Report) -> None:
    typer.echo(f"{report['model']}: {report['tokens']:,} tokens, {report['threads']} threads\n")
    rows = [
        [
            row["weights"],
            shown(row["bytes"] and row["bytes"] / 1e6, ".1f"),
            f"{row['perplexity']:.2f}",
            f"{row['kl']:.4f} ± {row['kl_stderr']:.4f}" if row["kl"] else "",
            shown(row["seconds_per_billion"], ".1f"),
        ]
        for row in report["rows"]
    ]
    print_table(["weights"], ["MB", "perplexity", "KL divergence", "s a billion weights"], rows)


def _rounded_forms(name: str, files: Mapping[str, Path], length: int) -> Iterator[Form]:
    options: dict[str, Any] = {"dtype": "float32", "max_length": length}
    yield Form("int4", logitpack.load(name, quantization="int4", **options), *_cost_of_int4(name))
    if "Q4_0" in files:
        # With no more bits than Q4_0 has, this shows what the levels and the search alone gain.
        with mock.patch.object(checkpoint, "bits_in_int4", lambda own, _: 8 if own == HEAD else 4):
            model, cost = logitpack.load(name, quantization="int4", **options), _cost_of_int4(name)
        yield Form("4-bit groups alone", model, *cost)
    for kind, path in files.items():
        size = sum(int(each.n_bytes) for each in peer_module("gguf").GGUFReader(path).tensors)
        yield Form(kind, logitpack.load(path, tokenizer=name, **options), size)


def _scores(forms: list[Form], ids: list[int]) -> list[tuple[float, float]]:
    """The first form is the exact one."""
    scores, exact = [], None
    for form in forms:
        logprobs = form.model.logits([ids[:-1]])[0].log_softmax(1)
        exact = logprobs if exact is None else exact
        loss = torch.nn.functional.nll_loss(logprobs, torch.tensor(ids[1:]))
        kl = torch.nn.functional.kl_div(logprobs, exact, reduction="batchmean", log_target=True)
        scores.append((float(loss), float(kl)))
    return scores


def _cost_of_int4(name: str) -> tuple[int, float]:
    """The weights' bytes, and the seconds to read and round a billion of them."""
    saved = SavedModel(name)
    family = describe(saved.config)
    layers = Transformer(family.architecture, 1, torch.float32, 1, "int4")
    stored = checkpoint.Checkpoint(family, layers, read_model(saved, family).tensors)
    names = [own for own, weight in layers.weights.items() if weight.compute is None]
    size, count, start = 0, 0, time.perf_counter()
    for _, weight in stored.weights(names):
        values = weight.embedding if isinstance(weight, Tied) else weight
        size, count = size + _bytes(values), count + int(np.prod(values.shape))
    return size, (time.perf_counter() - start) * 1e9 / count


def _bytes(values: Values) -> int:
    """As the CPU's kernels keep them. Weights that are not rounded count as float32, as in GGUF."""
    if not isinstance(values, QuantizedMatrix):
        return 4 * values.numel()
    is_short = torch.equal(values.scales.half().float(), values.scales)
    return values.codes.numel() * values.bits // 8 + values.scales.numel() * (2 if is_short else 4)
