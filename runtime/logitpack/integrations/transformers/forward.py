"""One call of the model, with the arguments and the outputs of transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from logitpack.errors import InputError
from logitpack.integrations._adapting import depth, integers, lacking
from logitpack.model import Model

IGNORED = -100  # the label of a position that the loss leaves out


def causal(
    model: Model, ids: Tensor, mask: Tensor | None, labels: Tensor | None, with_states: bool
) -> Any:
    logits, loss = model.logits(ids, attention_mask=mask), None
    if labels is not None:
        targets = _checked_labels(model, labels, ids)[:, 1:]
        if mask is not None:  # Padding counts neither as an input nor as a target.
            real = mask.cpu().bool()
            targets = targets.masked_fill(~(real[:, :-1] & real[:, 1:]), IGNORED)
        loss = _loss(logits[:, :-1], targets)
    states = _hidden_states(model, ids, attention_mask=mask) if with_states else None
    return _on(ids.device, CausalLMOutputWithPast, loss=loss, logits=logits, hidden_states=states)


def encoder_decoder(
    model: Model,
    ids: Tensor,
    mask: Tensor | None,
    labels: Tensor | None,
    with_states: bool,
    decoder_ids: Tensor | None,
) -> Any:
    if labels is not None:
        labels = _checked_labels(model, labels, labels if decoder_ids is None else decoder_ids)
        if decoder_ids is None:
            start = model.config.get("decoder_start_token_id") or 0
            shifted = torch.nn.functional.pad(labels, (1, -1), value=start)
            pad = model.config.get("pad_token_id") or 0
            decoder_ids = shifted.masked_fill(shifted == IGNORED, pad)
    inputs = {"attention_mask": mask, "decoder_input_ids": decoder_ids}
    logits = model.logits(ids, **inputs)
    loss = None if labels is None else _loss(logits, labels)
    states = _hidden_states(model, ids, **inputs) if with_states else None
    return _on(ids.device, Seq2SeqLMOutput, loss=loss, logits=logits, decoder_hidden_states=states)


def last(model: Model, ids: Tensor, mask: Tensor | None, decoder_ids: Tensor | None) -> Any:
    """The last column of the logits, without computing the others."""
    logits = model.logits(ids, attention_mask=mask, decoder_input_ids=decoder_ids, positions="last")
    if mask is not None and decoder_ids is None:
        logits[mask[:, -1].cpu() == 0] = 0  # Logits are zero at padding.
    output_class = CausalLMOutputWithPast if decoder_ids is None else Seq2SeqLMOutput
    return _on(ids.device, output_class, logits=logits[:, None])


def checked_mask(name: str, given: Any, ids: Tensor | None) -> Tensor | None:
    """The mask as a tensor, which must have the shape of `ids` if those are known."""
    if given is None:
        return None
    try:
        mask = torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{name} must be a tensor of 0s and 1s, not {given!r:.60}") from None
    if mask.ndim != 2 or (ids is not None and mask.shape != ids.shape):
        wanted = "[batch, length]" if ids is None else f"{list(ids.shape)}, like its ids"
        raise InputError(f"{name} must have shape {wanted}, not {list(mask.shape)}")
    return mask


def check_positions(given: Any, ids: Tensor, mask: Tensor | None) -> None:
    """Only the positions that logitpack would use anyway can be asked for."""
    if given is None:
        return
    position_ids = integers("position_ids", given)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    fits = position_ids.shape in (ids.shape, (1, *ids.shape[1:]))
    if not fits or (real & (position_ids != real.cumsum(-1) - 1)).any():
        raise lacking("position_ids other than 0, 1, 2, ... from each row's first real token")


def check_decoder_mask(given: Any, decoder_ids: Tensor | None) -> None:
    """Padding on the right needs no mask, because no real token attends to a later one."""
    mask = checked_mask("decoder_attention_mask", given, decoder_ids)
    if mask is not None and (mask.long().diff() > 0).any():
        raise lacking("a decoder_attention_mask with padding before a token", "pad on the right")


def _checked_labels(model: Model, labels: Any, like: Any) -> Tensor:
    is_batch = isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel()
    if not is_batch or labels.shape != like.shape:
        raise InputError("labels must be a tensor [batch, length], in the shape of the ids")
    known = (labels == IGNORED) | ((labels >= 0) & (labels < model.vocab_size))
    if labels.is_floating_point() or labels.dtype == torch.bool or not known.all():
        raise InputError(f"labels must be ids from 0 to {model.vocab_size - 1}, or {IGNORED}")
    return torch.as_tensor(labels).cpu().long()


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    # A row at a time, so that no second array as large as the logits is made.
    rows = zip(logits, targets, strict=True)
    sums = [torch.nn.functional.cross_entropy(*row, reduction="sum") for row in rows]
    return torch.stack(sums).sum() / (targets != IGNORED).sum()


def _hidden_states(model: Model, ids: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
    layers, config = range(depth(model) + 1), model.config
    narrows = config.get("word_embed_proj_dim") not in (None, config.get("hidden_size"))  # OPT-350M
    groups = [layers[:-1], layers[-1:]] if narrows else [layers]
    stacks = [model.hidden_states(ids, layers=group, **inputs) for group in groups]
    return tuple(states.to(ids.device) for stack in stacks for states in stack.unbind(1))


def _on(device: torch.device, output_class: type, **fields: Any) -> Any:
    moved = {name: each.to(device) for name, each in fields.items() if isinstance(each, Tensor)}
    return output_class(**fields | moved)
