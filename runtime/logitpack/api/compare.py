"""`compare`: how far one model's predictions are from another's, token by token."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitpack.api import Frontend
from logitpack.api.logits import Window, distributions
from logitpack.api.score import document_windows, fitted_contexts
from logitpack.arguments import each_request, listed, numbered
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.results import Comparison
from logitpack.text.chat import is_chat
from logitpack.text.pairs import Preference, WholePrompt
from logitpack.threads import in_foreground


def compare_frontends(base: Frontend, other: Frontend, inputs: Any) -> list[Comparison]:
    base.require("generate")
    other.require("generate")
    if base.is_encoder_decoder != other.is_encoder_decoder:
        raise InputError("only one of these models has an encoder; compare two of one kind")
    check_vocabularies(_vocabulary(base), _vocabulary(other))
    length = min(base.max_length, other.max_length)
    may_cut = any(each.may_cut for each in (base, other) if each.max_length == length)
    frontend = replace(base, max_length=length, may_cut=may_cut)
    items = listed("inputs", inputs)
    about: dict[int, dict[str, Any]] = {}
    parts, scored = list[Window](), {}

    indices = [index for index, item in enumerate(items) if _is_pair(item)]
    with numbered(indices):
        pairs = frontend.inputs.pairs([items[index] for index in indices])
        contexts = fitted_contexts(frontend, pairs)
    for index, pair, context in zip(indices, pairs, contexts, strict=True):
        parts.append(Window(index, context, pair.continuation))
        cut = context is not pair.context
        about[index] = {"context_ids": context, "truncated": cut, "find_offsets": pair.offsets}

    indices = [index for index in range(len(items)) if index not in about]
    with numbered(indices):
        documents = frontend.inputs.documents([items[index] for index in indices])
        windows = each_request(lambda each: document_windows(frontend, each), documents)
    for index, document, own in zip(indices, documents, windows, strict=True):
        parts += (Window(index, *each) for each in own)
        cut = document.scored is not None and len(own) > 1
        about[index] = {
            "context_ids": document.context,
            "truncated": cut,
            "find_offsets": document.offsets,
        }
        scored[index] = document.scored
    frontend.warn_of_truncation(
        sum(each["truncated"] for each in about.values()), len(items), stacklevel=4
    )

    nothing = torch.empty(0, base.architecture.vocab, dtype=torch.float64)
    found = [[_measures(np.empty(0, np.int32), nothing, nothing)] for _ in items]

    def measure() -> None:
        with base.client.holding_weights(other.client):
            for index, tokens, (ours, theirs) in distributions([frontend, other], parts):
                found[index].append(_measures(tokens, ours, theirs))

    in_foreground(measure)  # Its arithmetic would start a second OpenMP team on another thread.
    return [
        Comparison(**about[index], **_joined(pieces, scored.get(index)))
        for index, pieces in enumerate(found)
    ]


def _vocabulary(frontend: Frontend) -> tuple[int, Any]:
    tokenizer = frontend.inputs.tokenizer
    return frontend.architecture.vocab, tokenizer and tokenizer.hf


def check_vocabularies(base: tuple[int, Any], other: tuple[int, Any]) -> None:
    """Each side is the size of a vocabulary, and its tokenizer or None."""
    (base_size, base_tokenizer), (other_size, other_tokenizer) = base, other
    remedy = "their distributions cannot be compared; compare their perplexity per byte instead"
    if base_size != other_size:
        raise InputError(
            f"the vocabularies differ, with {base_size} and {other_size} tokens, so {remedy}"
        )
    if None not in (base_tokenizer, other_tokenizer) and base_tokenizer is not other_tokenizer:
        ours, theirs = base_tokenizer.get_vocab(), other_tokenizer.get_vocab()
        names = {index: token for token, index in theirs.items()}
        # One tokenizer may name ids that the other leaves unused, such as GGUF's padding.
        if clashes := [(i, t) for t, i in ours.items() if names.get(i, t) != t]:
            index, token = min(clashes)
            raise InputError(
                f"the vocabularies differ: id {index} is {token!r} in one and {names[index]!r} in "
                f"the other, so {remedy}"
            )


def _is_pair(item: Any) -> bool:
    """Two ids, and a chat of two messages, are documents."""
    if isinstance(item, Preference):
        return True
    if not isinstance(item, tuple | list) or len(item) != 2 or is_chat(item):
        return False
    is_context = isinstance(item[0], str | tuple | list | WholePrompt) or is_chat(item[0])
    return is_context or getattr(item[0], "ndim", 0) > 0


def _measures(tokens: Ids, base: Tensor, other: Tensor) -> dict[str, np.ndarray]:
    # A token that the base model bans adds nothing, where 0 * inf would be NaN.
    terms = torch.where(base > -torch.inf, base.exp() * (base - other), 0.0)
    rows = np.arange(len(tokens)), tokens
    return {
        "token_ids": tokens,
        "token_kl": terms.sum(1).clamp(min=0).float().numpy(),
        "base_logprobs": base.numpy()[rows].astype(np.float32),
        "other_logprobs": other.numpy()[rows].astype(np.float32),
        "base_top_ids": base.argmax(1).int().numpy(),
        "other_top_ids": other.argmax(1).int().numpy(),
    }


def _joined(pieces: list[dict[str, np.ndarray]], scored: np.ndarray | None) -> dict[str, Any]:
    """Each field's pieces end to end. For a chat, only the `scored` tokens are kept."""
    kept = slice(None) if scored is None else scored
    return {name: np.concatenate([piece[name] for piece in pieces])[kept] for name in pieces[0]}
