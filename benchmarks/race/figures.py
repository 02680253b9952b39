"""From times and counts to the figures that are reported."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.race.entry import Entry
from benchmarks.timing import Seconds
from benchmarks.workloads.census import slots
from logitpack import Stats


@dataclass
class Heat:
    """Everyone on one workload."""

    ours: Entry
    peers: list[Entry] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # peak FLOPS, just before each of our passes
    stats: tuple[Stats, Stats] = (Stats(), Stats())  # before and after our last


def of(heat: Heat, price: float | None) -> dict[str, Any]:
    """Where any answers differ, nobody's time is given: either side could be the wrong one."""
    workload, census, (before, after) = heat.ours.workload, heat.ours.census, heat.stats
    computed = after.tokens_computed - before.tokens_computed
    padded = after.tokens_padded - before.tokens_padded
    rate = max(heat.rates, default=None)
    least = census.flops / rate if census.flops and rate else None
    finished = [entry for entry in (heat.ours, *heat.peers) if not entry.failure]
    differences = {each.remote.name: each.disagreement for each in heat.peers if each.disagreement}
    results = [] if differences else [_result(entry, heat, least, price) for entry in finished]
    if results:
        results[0]["padding"] = padded / max(computed + padded, 1)
    return {
        "name": workload.name,
        "kind": workload.kind,
        "requests": len(workload.requests),
        "tokens_asked": sum(census.fed),
        "tokens_computed": computed,
        "forwards": after.forwards - before.forwards,
        "necessary_flops": census.flops,
        "peak_flops_per_second": rate,
        "seconds_at_peak": least,
        "results": results,
        "differences": differences,
        "failures": {each.remote.name: each.failure for each in heat.peers if each.failure},
    }


def _result(entry: Entry, heat: Heat, least: float | None, price: float | None) -> dict[str, Any]:
    """A sample is compared by tokens a second."""
    seconds, speed = Seconds.of(entry.seconds), _speed(entry)
    figures = {
        "contender": entry.remote.name,
        "requests": len(entry.indices),
        "seconds": asdict(seconds),
        "tokens_per_second": speed,
        "share_of_peak": least and least * speed / sum(entry.census.fed),
        "peak_host_bytes": entry.peak_bytes,
        "cost_per_million_tokens": price / 3600 * 1e6 / speed if price and speed else None,
    }
    if entry is heat.ours:
        return figures
    filled = sum(group.length for group in entry.groups)
    batched = entry.workload.kind == "loglikelihood"  # windows are not sorted, and answers grow
    return figures | {
        "logitpack_speedup": _speed(heat.ours) / speed if speed else None,
        "batch_size": entry.batch_size,
        "forecast_seconds_by_batch_size": entry.forecasts,
        "padding": 1 - filled / slots(entry.groups, entry.batch_size) if batched else None,
        "largest_gap": entry.largest_gap if math.isfinite(entry.largest_gap) else None,
        "logits_cache_faults": entry.cache_faults,
    }


def _speed(entry: Entry) -> float:
    """In tokens asked, over the whole workload.

    A sample's time is scaled by the tokens run, since the logits cache may save more or less on it.
    """
    size = entry.batch_size if entry.workload.kind == "loglikelihood" else 1
    whole, run = (max(1, slots(groups, size)) for groups in (entry.census.groups, entry.groups))
    return sum(entry.census.fed) / (statistics.median(entry.seconds) * whole / run)
