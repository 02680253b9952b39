"""Runs requests pack by pack, and hands each its values as soon as it has them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from logitpack.running.forwards import Forwards
from logitpack.running.isolation import NotFinite
from logitpack.running.readers import Reader, Values
from logitpack.running.watching import check_in
from logitpack.scheduling.batches import Batch, Request, batches
from logitpack.scheduling.plan import Ids, Pack

_Outcome = tuple[Batch, Pack, Values] | None


def read(
    forwards: Forwards, reader: Reader, requests: Sequence[Request]
) -> Iterator[tuple[int, Values]]:
    """Every request must want at least one position."""
    pieces: dict[int, list[Values]] = defaultdict(list)  # of requests that span packs
    for batch, pack, values in filter(
        None, forwards.worker.run_ahead(_jobs(forwards, reader, requests))
    ):
        first_reads = batch.plan.first_reads
        owners = first_reads.searchsorted(pack.reads, "right") - 1
        if len(faulty := _not_finite(values[0])):
            raise NotFinite([batch.indices[owner] for owner in np.unique(owners[faulty])])
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        stops = np.append(starts[1:], len(owners))
        complete = pack.reads[stops - 1] + 1 == first_reads[owners[starts] + 1]
        columns = (each.tolist() for each in (owners[starts], starts, stops, complete))
        for owner, start, stop, is_complete in zip(*columns, strict=True):
            index, piece = batch.indices[owner], tuple(each[start:stop] for each in values)
            if not is_complete:
                pieces[index].append(piece)
            elif index in pieces:
                yield index, tuple(map(np.concatenate, zip(*pieces.pop(index), piece, strict=True)))
            else:
                yield index, piece


def _jobs(
    forwards: Forwards, reader: Reader, requests: Sequence[Request]
) -> Iterator[Callable[[], _Outcome]]:
    def run(batch: Batch, pack: Pack, targets: Ids) -> _Outcome:
        forwards.forward(pack, reader.taps)
        if not len(pack.reads):
            return None
        return batch, pack, reader(forwards.backend, pack.read_rows, targets)

    for batch in batches(requests, forwards.layout.buckets, forwards.layout.encoder_tokens):
        if batch.sources is not None:
            yield partial(forwards.encode, batch.sources)
        given = [each.targets for each in batch.requests if each.targets is not None]
        targets = np.concatenate(given) if given else np.zeros(batch.plan.first_reads[-1], np.int32)
        for pack in batch.packs():
            check_in()
            yield partial(run, batch, pack, targets[pack.reads])


def _not_finite(values: np.ndarray) -> np.ndarray:
    # A sum shows any NaN or infinity in one pass, without an array of flags as large as the logits.
    sums = values if values.ndim == 1 else torch.from_numpy(values).flatten(1).sum(1).numpy()
    return np.flatnonzero(~np.isfinite(sums))
