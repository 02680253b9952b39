"""Cuts a call into runs of its sorted sequences, so that few prefixes are computed twice."""

import zlib
from collections.abc import Sequence

import numpy as np

from logitpack.running.streams import Prompt
from logitpack.scheduling.batches import Request
from logitpack.scheduling.plan import Bucket, Ids, Plan

_SLOTS_PER_NEW_TOKEN = 16  # a decode step of 32 sequences costs about as much as a pack of 512


def shares(jobs: Sequence[Request | Prompt], replicas: int, pack: int) -> list[list[int]]:
    """The indices for each replica that has work. Work for one pack is not split."""
    if not jobs:
        return []
    sequences = list(map(_sequence, jobs))
    lengths = np.array([len(ids) for ids in sequences])
    plan = Plan(sequences, lengths.tolist(), [Bucket(pack, int(lengths.max()))])
    budgets = np.array([job.budget if isinstance(job, Prompt) else 0 for job in jobs])
    costs = (lengths + budgets * _SLOTS_PER_NEW_TOKEN)[plan.order] - plan.shared
    total = int(costs.sum())
    count = min(replicas, -(-total // pack))
    middles = costs.cumsum() - costs / 2
    cuts = middles.searchsorted(np.arange(1, count) * total / count)
    return [share.tolist() for share in np.split(plan.order, cuts) if len(share)]


def _sequence(job: Request | Prompt) -> Ids:
    if job.source is None:
        return job.ids
    # An encoder shares whole inputs only, so different ones must differ from the first id.
    mark = np.array([zlib.crc32(job.source.tobytes()) >> 1], np.int32)
    return np.concatenate([mark, job.source, job.ids])
