"""Lays out an encoder's pack, in which each token sees all of its own sequence and no other."""

import numpy as np

from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.interface import Batch, Bucket, Keys
from logitpack.layers.architecture import Architecture


def slots_of(starts: Ids, lengths: Ids) -> Ids:
    """The slots of some runs, one run after another."""
    gaps = starts - (np.cumsum(lengths) - lengths)
    slots: Ids = (np.arange(lengths.sum()) + gaps.repeat(lengths)).astype(np.int32)
    return slots


def encoder_batch(
    architecture: Architecture, bucket: Bucket, starts: Ids, lengths: Ids, ids: Ids, types: Ids
) -> Batch:
    """Sequence i takes `lengths[i]` slots from `starts[i]` on. `starts` ascend from 0.

    `ids` and `types` have the sequences end to end. A slot between two of them is padding, which
    repeats the first token and sees only itself.
    """
    slots = slots_of(starts, lengths)
    every = np.arange(slots[-1] + 1, dtype=np.int32)
    input_ids, first, end = np.full_like(every, ids[0]), every.copy(), every + 1
    input_ids[slots], first[slots] = ids, starts.repeat(lengths)
    end[slots] = (starts + lengths).repeat(lengths)
    rows = np.stack([every - first, np.zeros_like(every)])
    rows[1, slots] = types
    if (padding_id := architecture.padding_id) is not None:
        is_counted = input_ids != padding_id
        counts = np.append(0, np.cumsum(is_counted))
        rows[0] = (counts[1:] - counts[first]) * is_counted + padding_id
    own = Keys(every, first, end, every - first)
    return Batch(
        "prefill", bucket, input_ids, own, Keys(), Keys(), NO_IDS, position_and_type_ids=rows
    )
