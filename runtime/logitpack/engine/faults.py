"""Finds which part of a step a NaN has spoilt, and which requests may have caused it.

A NaN spreads to other slots even through the mask, by a product with zero. So a faulty output
proves nothing about its request, unless the request ran alone.

The suspects are the requests whose rows hold a NaN in the earliest layer. An encoder does not show
that, so its inputs are tried again in halves. Spoilt rows never enter the prefix cache, and all
earlier progress stays. The other requests are tried again without new ones, in a `Lane` of their
own, so that later requests cannot spoil them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from logitpack.arrays import NO_IDS, Ids, Mask
from logitpack.backends.interface import Backend
from logitpack.engine.decode import RunningSequence
from logitpack.engine.prefill import Chunk
from logitpack.engine.request import Request

REASON = (
    "the model gave a NaN or an infinity; check its weights, and if dtype is float16, "
    "use bfloat16 or float32"
)


@dataclass
class Fault:
    """The part of a step that must be undone. The rest of the step is right."""

    chunks: list[Chunk] = field(default_factory=list)
    sequences: list[RunningSequence] = field(default_factory=list)
    suspects: list[Request] = field(default_factory=list)  # They must run alone.
    guilty: list[Request] = field(default_factory=list)  # They gave a NaN while alone.
    # An encoder does not show where a NaN began. One of these chunks has the input that caused it.
    encodings: list[Chunk] = field(default_factory=list)

    def accuse(self, requests: Sequence[Request], is_isolated: bool) -> None:
        if is_isolated:
            self.guilty += requests
        else:
            self.suspects += requests


class Damage(NamedTuple):
    """The rows of the KV cache that the last forward wrote, by slot."""

    is_spoilt: Mask
    is_source: Mask  # The NaN most likely began in these slots.


def inspect(backend: Backend, finite_slots: Ids = NO_IDS) -> Damage | None:
    """The result is None if the rows are sound. `finite_slots` had a finite last state.

    A NaN in a row reaches that token's rows in all later layers, so the last layer shows it. It
    spreads to other tokens only after the first layer that shows it. DeltaNet is the exception,
    but it spreads the NaN to only a part of their rows.
    """
    layers = backend.count_nonfinite(finite_slots)
    if (last := next(layers, None)) is None or not last.any():
        return None
    counts = [last, *layers]
    first = next(layer for layer in reversed(counts) if layer.any())
    return Damage(np.sum(counts, 0) > 0, first == first.max())


def in_encoder(chunks: Sequence[Chunk], damage: Damage) -> Fault:
    """The decoder has not run, so all chunks are undone."""
    fault, start = Fault(chunks=list(chunks)), 0
    for chunk in chunks:
        if damage.is_spoilt[start : start + len(chunk.to_encode)].any():
            fault.encodings.append(chunk)
        start += len(chunk.to_encode)
    if len(fault.encodings) == 1:
        group = fault.encodings[0].group
        fault.accuse(group.unfinished(), group.isolated)
    return fault


def in_prefill(faulty_reads: dict[Chunk, Mask], damage: Damage | None) -> Fault:
    """`faulty_reads` has a flag for each of each chunk's `read_slots`."""
    fault = Fault()
    for chunk, is_faulty in faulty_reads.items():
        group, slots = chunk.group, chunk.own.start_ids
        is_spoilt = damage is not None and damage.is_spoilt[slots].any()
        if is_spoilt and group.isolated and group.wants_inner_layers_only:
            # The NaN may begin above the layers that it wants. Its outputs will tell.
            group.is_cacheable = is_spoilt = False
        if not (is_spoilt or is_faulty.any()):
            continue
        fault.chunks.append(chunk)
        if group.isolated:
            fault.guilty += group.requests
        elif damage is not None:
            fault.suspects += group.requests_with(
                chunk.nodes[chunk.is_new][damage.is_source[slots]]
            )
        else:
            readers = np.unique(chunk.read_requests[chunk.read_is_new][is_faulty])
            fault.suspects += [group.requests[index] for index in readers.tolist()]
    return fault


def in_decode(
    sequences: Sequence[RunningSequence], is_faulty: Mask, damage: Damage | None
) -> Fault:
    fault = Fault(sequences=[sequences[slot] for slot in np.flatnonzero(is_faulty).tolist()])
    for slot in _sources(is_faulty, damage):
        fault.accuse([sequences[slot].request], sequences[slot].isolated)
    return fault


def _sources(is_faulty: Mask, damage: Damage | None) -> np.ndarray:
    """Which of a decode step's faulty slots to suspect."""
    if damage is not None and (is_source := is_faulty & damage.is_source).any():
        return np.flatnonzero(is_source)
    return np.flatnonzero(is_faulty)
