"""`logits` and `hidden_states`, and a way through long texts' logits that never holds them all."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitpack.api import Frontend, encoder_ids
from logitpack.arguments import each_request, integer, listed, one_of
from logitpack.arrays import NO_IDS, Ids
from logitpack.engine.call import Call
from logitpack.engine.request import OutputSpec, Request
from logitpack.errors import InputError

Rows = Tensor | list[Tensor]

_LOGITS_AT_A_TIME = 2**25  # These take 128 MiB for each model.
_MOST_ROWS = 1024
_ROWS_IN_FLOAT64 = 16


@dataclass(frozen=True)
class _Sequences:
    ids: list[Ids]  # They have no padding, so a row that is all padding is empty.
    offsets: list[int]  # Each starts at this place in its row.
    length: int | None  # The rows have this length, if they came as one tensor.
    texts: Container[int] = ()  # These inputs were not given as ids.


@dataclass(frozen=True)
class ForwardArguments:
    """The arguments that say what is fed, and which positions are wanted."""

    inputs: Any
    attention_mask: Any
    token_type_ids: Any
    positions: Any
    decoder_input_ids: Any


def logits(frontend: Frontend, asked: ForwardArguments) -> Rows:
    frontend.require("score")
    return _read(frontend, asked, OutputSpec(logits=True), (frontend.architecture.vocab,))


def hidden_states(frontend: Frontend, asked: ForwardArguments, layers: Any) -> Rows:
    architecture = frontend.architecture
    depth = len(architecture.layers)
    given = [-1] if layers is None else listed("layers", layers)
    numbers = [integer("a layer", layer, -depth - 1, depth) % (depth + 1) for layer in given]
    widths = {
        architecture.output_width if layer == depth else architecture.width for layer in numbers
    }
    if not widths:
        raise InputError("layers must list at least one layer")
    if len(widths) > 1:
        raise InputError(
            "this model's last hidden state is narrower than the others; ask for it alone"
        )
    spec = OutputSpec(hidden_layers=tuple(None if each == depth else each for each in numbers))
    rows = _read(frontend, asked, spec, (len(numbers), *widths))

    def arranged(states: Tensor) -> Tensor:
        """They are read as [..., length, layers, width]."""
        if layers is None:
            return states.squeeze(-2)
        return states if asked.positions == "last" else states.transpose(-3, -2).contiguous()

    return arranged(rows) if isinstance(rows, Tensor) else list(map(arranged, rows))


def _read(
    frontend: Frontend, asked: ForwardArguments, spec: OutputSpec, shape: tuple[int, ...]
) -> Rows:
    last = one_of("positions", asked.positions, ["all", "last"]) == "last"
    fed = given = _sequences(frontend, "inputs", asked.inputs, asked.attention_mask)
    if frontend.is_encoder_decoder and asked.decoder_input_ids is None:
        start = frontend.family.decoder_start
        raise InputError(f"this model needs decoder_input_ids that start with id {start}")
    if asked.decoder_input_ids is not None:
        if not frontend.is_encoder_decoder:
            raise InputError("decoder_input_ids is for models with an encoder; leave it out")
        fed = _sequences(frontend, "decoder_input_ids", asked.decoder_input_ids, None, text=False)
        if len(fed.ids) != len(given.ids):
            raise InputError(
                f"there are {len(given.ids)} inputs but {len(fed.ids)} decoder_input_ids"
            )

    types = _token_types(frontend, asked.token_type_ids, given)
    present = [index for index, ids in enumerate(given.ids) if len(ids)]
    requests = [
        Request(
            fed.ids[i],
            NO_IDS,
            spec,
            prompt_outputs=1 if last else len(fed.ids[i]),
            encoder_ids=None if fed is given else given.ids[i],
            token_type_ids=types[i],
            salt=frontend.salt,
        )
        for i in present
    ]
    rows: dict[int, Tensor] = {}
    batch = None
    if fed.length is not None:  # NumPy's zeros cost nothing until they are written.
        batch = torch.from_numpy(
            np.zeros((len(fed.ids), 1 if last else fed.length, *shape), np.float32)
        )
    with Call(frontend.client, requests, input_of=present.__getitem__) as call:
        for output in call:
            values = output.values.logits if spec.logits else output.values.hidden_states
            index, found = present[output.request], torch.from_numpy(values)
            if batch is None:
                rows[index] = found[0] if last else found
            else:
                batch[index].narrow(0, 0 if last else fed.offsets[index], len(found)).copy_(found)
    if batch is not None:
        return batch[:, 0] if last else batch
    zeros = partial(torch.zeros, dtype=torch.float32, device="cpu")
    return [
        rows[index] if index in rows else zeros(shape if last else (len(ids), *shape))
        for index, ids in enumerate(fed.ids)
    ]


def _sequences(
    frontend: Frontend, name: str, given: Any, mask: Any, text: bool = True
) -> _Sequences:
    def fitting(ids: Ids) -> Ids:
        if len(ids) > frontend.max_length:
            raise InputError(
                f"it has {len(ids)} tokens, but max_length is {frontend.max_length}; "
                "shorten it, or load the model with a larger max_length "
                f"(--max-length {len(ids)})"
            )
        if not len(ids) and mask is None:
            raise InputError("it has no tokens; give it at least one")
        return ids

    if not isinstance(given, Tensor | np.ndarray):
        if mask is not None:
            raise InputError("attention_mask goes with a tensor of ids; a list needs no padding")
        items = listed(name, given)
        if text:
            ids = frontend.inputs.prompts(items, truncate=False, allow_empty=True)
        else:
            ids = each_request(frontend.inputs.ids, items)
        texts = {index for index, item in enumerate(items) if not encoder_ids.is_ids(item)}
        return _Sequences(each_request(fitting, ids), [0] * len(ids), None, texts)

    if given.ndim != 2:
        raise InputError(f"{name} must have shape [batch, length], not {list(given.shape)}")
    if mask is None:
        spans = [slice(0, given.shape[1])] * len(given)
    else:
        spans = _unpadded_spans(mask, tuple(given.shape))
    ids = each_request(
        frontend.inputs.ids, (row[span] for row, span in zip(given, spans, strict=True))
    )
    return _Sequences(each_request(fitting, ids), [span.start for span in spans], given.shape[1])


def _token_types(frontend: Frontend, given: Any, sequences: _Sequences) -> Sequence[Ids | None]:
    count = max(frontend.architecture.token_types, 1)

    def check_needs_none(index: int) -> None:
        if index not in sequences.texts:
            encoder_ids.check_not_a_pair(frontend, sequences.ids[index], "pass token_type_ids")

    def checked(index: int) -> Ids:
        row, start, length = rows[index], sequences.offsets[index], len(sequences.ids[index])
        types = np.array(row.tolist() if isinstance(row, Tensor) else row, object)
        if types.shape != (sequences.length or length,):
            raise InputError("its token_type_ids must have one entry for each of its ids")
        if not np.isin(types, range(count)).all():
            raise InputError(f"its token_type_ids must be 0 to {count - 1}, this model's types")
        return types[start : start + length].astype(np.int32)

    indices = range(len(sequences.ids))
    if given is None:
        each_request(check_needs_none, indices)
        return [None] * len(indices)
    if len(rows := listed("token_type_ids", given)) != len(indices):
        raise InputError(f"there are {len(indices)} inputs but {len(rows)} token_type_ids")
    return each_request(checked, indices)


def _unpadded_spans(given: Any, shape: tuple[int, ...]) -> list[slice]:
    def span(row: np.ndarray) -> slice:
        first, count = int(row.argmax()) if len(row) else 0, int(row.sum())
        if not row[first : first + count].all():
            raise InputError("its attention_mask has a gap; put padding only at the ends")
        return slice(first, first + count)

    try:
        mask = np.asarray(given.cpu().float() if isinstance(given, Tensor) else given, np.float32)
    except (TypeError, ValueError):
        mask = np.empty(0, np.float32)
    if mask.shape != shape or not np.isin(mask, (0, 1)).all():
        raise InputError(f"attention_mask must be zeros and ones in the ids' shape, {list(shape)}")
    return each_request(span, mask)


class Window(NamedTuple):
    owner: int  # It is a part of the input with this index.
    context: Ids
    tokens: Ids


class _Slice(NamedTuple):
    window: Window
    start: int
    stop: int


def distributions(
    frontends: Sequence[Frontend], windows: Sequence[Window]
) -> Iterator[tuple[int, Ids, list[Tensor]]]:
    """In order: an input's index, some of its tokens, and the distributions that predict them.

    Each model gives log-probabilities in float64, of shape [tokens, vocabulary]. This makes many
    calls, so hold the models' weights around it.
    """
    rows = min(max(_LOGITS_AT_A_TIME // frontends[0].architecture.vocab, 1), _MOST_ROWS)
    for slices in _batched(windows, rows):
        found = [_logits(frontend, slices) for frontend in frontends]
        for window, start, stop in slices:
            logits = [each.pop(0) for each in found]
            for first in range(0, stop - start, _ROWS_IN_FLOAT64):
                own = slice(first, first + _ROWS_IN_FLOAT64)
                logprobs = [each[own].double().log_softmax(1) for each in logits]
                yield window.owner, window.tokens[start:stop][own], logprobs
            del logits  # Otherwise they stay in memory while the next batch is computed.


def _batched(windows: Sequence[Window], rows: int) -> Iterator[list[_Slice]]:
    batch, room = [], rows
    for window in windows:
        start = 0
        while start < len(window.tokens):
            stop = min(start + room, len(window.tokens))
            batch.append(_Slice(window, start, stop))
            room -= stop - start
            start = stop
            if not room:
                yield batch
                batch, room = [], rows
    if batch:
        yield batch


def _logits(frontend: Frontend, slices: Sequence[_Slice]) -> list[Tensor]:
    requests = []
    for window, start, stop in slices:
        scoring = frontend.request(window.context, OutputSpec())
        fed = np.concatenate([scoring.prompt, window.tokens[: stop - 1]])
        request = Request(fed, NO_IDS, OutputSpec(logits=True), stop - start, salt=frontend.salt)
        request.encoder_ids = scoring.encoder_ids
        request.will_be_extended = stop < len(window.tokens)
        requests.append(request)
    with Call(frontend.client, requests, input_of=lambda at: slices[at].window.owner) as call:
        found = {output.request: output.values.logits for output in call}
    return [torch.from_numpy(found[index]) for index in range(len(slices))]
