"""Compares a binary's results with the CPU's, to tell a fault from a rounding error.

No fixed tolerance can do that: rounding moves most rows by under 1%, and some rows of some models
by 100%. So the CPU runs the graph's own stages on the device's tensors, once in float32 and once
rounding as the graph does, and the device may be off by a small multiple of the difference.

- Hidden states, keys and values are judged by each row, its worst value, each column, and the
  median row.
- A head is judged in nats, by its log-probabilities, its entropies, and the logit of each id that
  it returns.
- A mixture is judged by how far its chosen experts' logits are from the best ones. The CPU then
  follows the device's choice.
- A commit must write its rows of the KV cache exactly, and change no other.
- A fold must write its one state, to within the rounding of its terms, and change no other.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from logitpack.backends.compiled.builds import split_by_layers, stages_of
from logitpack.backends.compiled.graphs import TARGETS
from logitpack.backends.compiled.stages import Commit, FoldStates, Layers, Reduce, Stage, Table
from logitpack.layers.basic import MASK_VALUE, Linear, Norm
from logitpack.layers.delta_rule import fold
from logitpack_compiler.graph import Graph

Read = Callable[[str, int], Tensor]  # It takes a tensor's name and a rank.

# Errors up to these sizes are never a fault. The chip's exp and rsqrt are not the CPU's.
_RELATIVE, _NATS = 1e-3, 5e-3
_ENOUGH_ROWS = 8  # The median of fewer rows varies too much to be judged.
# A first run on the CPU rounds as the graph does. The device may be off by these multiples of its
# errors, in any one row or column and in the median row.
_ANY_ROW, _MEDIAN_ROW = 3.0, 2.0
# That run may have been lucky in a row where two keys nearly tie. So while anything is over its
# limit, further runs add noise of a few times the rounding, and these multiples apply to them.
_ANY_NOISY_ROW, _MEDIAN_NOISY_ROW = 1.5, 0.5
_NOISY_RUNS = 12
_LEAST_NOISE = 2e-6  # Long sums in float32 lose more than its last bit.
_FORGOTTEN_TERM = 1e-7  # Rounding may decide whether a fold drops a term that has all but decayed.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul")


class _Errors(NamedTuple):
    """One kind of error in one output. A value that is not finite has an infinite error."""

    subject: str  # for a message, such as "a row of hidden"
    sizes: Tensor  # [..., rows or columns], or a single number if it is the median row's
    in_nats: bool = False

    @property
    def negligible(self) -> float:
        return _NATS if self.in_nats else _RELATIVE


class Comparison(NamedTuple):
    fault: str | None
    is_complete: bool = True  # Rows in which the CPU overflows too are not judged.


def compare(graph: Graph, before: Read, after: Read, dtype: torch.dtype) -> Comparison:
    """`before` reads the tensors that a launch began with, and `after` those that it left."""
    if isinstance(stages_of(graph)[-1], Commit):
        return Comparison(_fault_in_commit(graph, before, after))
    if isinstance(stages_of(graph)[-1], FoldStates):
        return Comparison(_fault_in_fold(graph, before, after))
    found = [{p.name: after(p.name, r) for p in graph.outputs} for r in range(graph.replicas)]

    def read(name: str, rank: int) -> Tensor:
        """The CPU follows the device's choice of experts."""
        return found[rank][name] if name.startswith("experts.") else before(name, rank)

    exact = _run_on_cpu(graph, read, rounds=False)
    errors = _measure(graph, found, exact)
    limits = [torch.full_like(each.sizes, each.negligible) for each in errors]
    noise = max(torch.finfo(dtype).eps / 2, _LEAST_NOISE)
    for run in range(1 + _NOISY_RUNS):
        over = _over_their_limits(errors, limits)
        # More runs would hardly change the median row's limit.
        if not over or (run > 1 and any(each.sizes.ndim == 0 for each, _ in over)):
            break
        rounded = _run_on_cpu(graph, read, rounds=True, noise=noise if run else 0.0, seed=run)
        limits = [
            torch.maximum(limit, _allowed(each.sizes, is_noisy=run > 0))
            for limit, each in zip(limits, _measure(graph, rounded, exact), strict=True)
        ]
    if over := _over_their_limits(errors, limits):
        return Comparison(_describe(*over[0]))
    return Comparison(None, is_complete=all(each.sizes.isfinite().all() for each in errors))


def _allowed(rounding: Tensor, is_noisy: bool) -> Tensor:
    if rounding.ndim == 0:
        return rounding * (_MEDIAN_NOISY_ROW if is_noisy else _MEDIAN_ROW)
    # A row whose error happened to be small may be off as much as most others are.
    usual = rounding.where(rounding.isfinite(), torch.nan).nanquantile(0.9).nan_to_num()
    return rounding.clamp_min(usual) * (_ANY_NOISY_ROW if is_noisy else _ANY_ROW)


def _over_their_limits(errors: list[_Errors], limits: list[Tensor]) -> list[tuple[_Errors, Tensor]]:
    pairs = zip(errors, limits, strict=True)
    return [(each, limit) for each, limit in pairs if (each.sizes > limit).any()]


def _describe(errors: _Errors, limits: Tensor) -> str:
    worst = (errors.sizes / limits).nan_to_num(0).argmax()
    size, limit = (float(each.flatten()[worst]) for each in (errors.sizes, limits))
    if size == torch.inf:
        return f"{errors.subject} is not finite, or not valid"
    amount = "{:.3f} nats" if errors.in_nats else "{:.2%}"
    return (
        f"{errors.subject} is off by {amount.format(size)}, "
        f"and rounding explains at most {amount.format(limit)}"
    )


def _fault_in_commit(graph: Graph, before: Read, after: Read) -> str | None:
    """A commit only moves rows, so it must be exact. One layer's cache is held at a time."""
    unpack, commit = stages_of(graph)
    assert isinstance(commit, Commit)
    for rank in range(graph.replicas):
        table = {"batch": before("batch", rank)}
        unpack.compute(table)
        for index in commit.indices:
            name, fresh = f"cache.{index}", before(f"fresh.{index}", rank)
            expected = before(name, rank).index_copy(0, table[commit.list_of(index)].long(), fresh)
            differs = _differs(after(name, rank), expected)
            # All padding is written to the last row, so any of it may end up there.
            if wrong := int(differs[:-1].any(1).sum()):
                return f"{wrong:,} rows of {name} are wrong on rank {rank}"
    return None


def _fault_in_fold(graph: Graph, before: Read, after: Read) -> str | None:
    """A fold computes in float32. The errors of its terms add up as their squares do."""
    (stage,) = stages_of(graph)
    assert isinstance(stage, FoldStates)
    heads = stage.shape.value_heads
    for rank, index in product(range(graph.replicas), stage.indices):
        source, target, rows = stage.unpack(before("fold", rank))
        name, tokens = f"state.{index}", before(f"cache.{index}", rank)[rows].float()
        states, found = before(name, rank), after(name, rank)
        expected = fold(stage.shape, states[source], tokens)
        squares = torch.cat([tokens[:, :-heads].square(), 2 * tokens[:, -heads:]], 1)
        spread = fold(stage.shape, states[source].square(), squares).sqrt()
        limits = _RELATIVE * (expected.abs() + _ANY_ROW * spread) + _FORGOTTEN_TERM
        if not ((found[target] - expected).abs() <= limits)[expected.isfinite()].all():
            return f"the new state in {name} is wrong on rank {rank}"
        if wrong := int(_differs(found, states).any(1).index_fill(0, target, False).sum()):
            return f"{wrong:,} other states in {name} have changed on rank {rank}"
    return None


def _differs(found: Tensor, expected: Tensor) -> Tensor:
    return (found != expected) & ~(found.isnan() & expected.isnan())


def _measure(graph: Graph, found: Sequence[Table], exact: Sequence[Table]) -> list[_Errors]:
    """How far each rank's outputs are from the `exact` ones.

    `found` comes from the device, or from a run on the CPU that rounds.
    """

    def stacked(tables: Sequence[Table], name: str) -> Tensor:
        return torch.stack([table[name] for table in tables])  # [ranks, rows, columns]

    errors: list[_Errors] = []
    for name in (port.name for port in graph.outputs):
        outputs = stacked(found, name)
        if name == "logits":
            errors += _of_logits(outputs, stacked(exact, name))
        elif name == "summary":
            reduce = stages_of(graph)[-1]
            assert isinstance(reduce, Reduce)
            errors += _of_summary(reduce, outputs, stacked(exact, name), stacked(exact, "logits"))
        elif name.startswith("experts."):
            router = name.replace("experts", "router")
            logits = stacked(exact, router)
            if router in found[0]:  # A run on the CPU chooses nothing, but shows how logits vary.
                sizes = (stacked(found, router) - logits).abs().amax(2)
            else:
                sizes = _choice_errors(outputs, logits)
            errors.append(_Errors(f"a token's choice in {name}", sizes, in_nats=True))
        else:
            errors += _of_rows(name, outputs.float(), stacked(exact, name).float())
    return [each._replace(sizes=each.sizes.nan_to_num(torch.inf, torch.inf)) for each in errors]


def _of_rows(name: str, found: Tensor, exact: Tensor) -> Iterator[_Errors]:
    # An error counts against the value's own size plus a typical size, so that values near zero
    # do not dominate. Medians ignore the few huge activations that language models have.
    by_row = exact.abs().where(exact != 0, torch.nan).nanmedian(2, keepdim=True).values
    typical = torch.fmax(by_row, by_row.nanmedian()).nan_to_num() + torch.finfo().tiny
    errors = (found - exact).abs() / (exact.abs() + typical)
    rows = errors.square().mean(2).sqrt()
    yield _Errors(f"a row of {name}", rows)
    yield _Errors(f"a value of {name}", errors.amax(2))
    if len(distinct := _distinct_rows(exact)) >= _ENOUGH_ROWS:
        yield _Errors(f"a column of {name}", errors[:, distinct].nanmedian(1).values)
        yield _Errors(f"the median row of {name}", rows[:, distinct].nanmedian(1).values.amax())


def _of_logits(found: Tensor, exact: Tensor) -> Iterator[_Errors]:
    offsets = found.logsumexp((0, 2)) - exact.logsumexp((0, 2))
    yield from _of_head(_differences(found, exact, offsets), offsets, exact)


def _of_summary(reduce: Reduce, found: Tensor, exact: Tensor, logits: Tensor) -> Iterator[_Errors]:
    """`logits` are the exact ones, which the ids in `found` are looked up in."""
    sizes = [3, TARGETS + reduce.candidates, reduce.candidates]
    moments, stated, ids = found.split(sizes, 2)
    exact_moments, exact_stated, _ = exact.split(sizes, 2)
    total, entropy = _merged(moments)
    exact_total, exact_entropy = _merged(exact_moments)
    offsets = total - exact_total
    yield from _of_head(_differences(stated, exact_stated, offsets), offsets, logits)
    if reduce.entropy:
        yield _Errors("an entropy", (entropy - exact_entropy).abs(), in_nats=True)

    # A rank with too few tokens fills up with masked ones, whose ids the host does not use.
    top, ids = (each.transpose(0, 1).flatten(1) for each in (stated[:, :, TARGETS:], ids))
    logits, is_used = logits.transpose(0, 1).flatten(1), top > MASK_VALUE / 2
    places = ids.nan_to_num().clamp(0, logits.shape[1] - 1).long()
    errors = (top - offsets[:, None] - logits.gather(1, places)).abs().where(is_used, 0)
    ordered = ids.where(is_used, torch.nan).sort().values
    is_invalid = ((places != ids) & is_used).any(1) | (ordered.diff() == 0).any(1)
    worst = errors.amax(1).where(~is_invalid, torch.inf)
    yield _Errors("the logit of a top id", worst, in_nats=True)


def _of_head(rows: Tensor, offsets: Tensor, logits: Tensor) -> Iterator[_Errors]:
    """`offsets` are the errors that all of a row's logits share, which no probability shows."""
    yield _Errors("a log-probability", rows, in_nats=True)
    yield _Errors("the sum over the vocabulary", offsets.abs(), in_nats=True)
    if len(distinct := _distinct_rows(logits[:1, :, :1024])) >= _ENOUGH_ROWS:
        median = rows[distinct].nanmedian()
        yield _Errors("the median row's log-probabilities", median, in_nats=True)


def _differences(found: Tensor, exact: Tensor, offsets: Tensor) -> Tensor:
    """From [ranks, rows, any] logits, the largest error in each row's log-probabilities."""
    is_masked = (found <= MASK_VALUE / 2) & (exact <= MASK_VALUE / 2)
    return (found - exact - offsets[:, None]).abs().where(~is_masked, 0).amax((0, 2))


def _merged(moments: Tensor) -> tuple[Tensor, Tensor]:
    """From each rank's moments, the logarithm of each row's total and its entropy."""
    peaks, sums, weighted = moments.double().unbind(2)
    sums, weighted = (each.where(~(peaks <= MASK_VALUE / 2), 0) for each in (sums, weighted))
    below = peaks.clamp_min(MASK_VALUE) - peaks.amax(0)
    total = (below.exp() * sums).sum(0)
    entropy = total.log() - (below.exp() * (weighted + sums * below)).sum(0) / total
    return (peaks.amax(0) + total.log()).float(), entropy.float()


def _choice_errors(chosen: Tensor, logits: Tensor) -> Tensor:
    """For each token, how far the logits of its chosen experts are from the best ones."""
    places = chosen.long().clamp(0, logits.shape[2] - 1)
    regrets = (logits.gather(2, places) - logits.topk(chosen.shape[2]).values).abs().amax(2)
    is_invalid = (places != chosen).any(2) | (places.sort().values.diff() == 0).any(2)
    return regrets.where(~is_invalid, torch.inf)


def _distinct_rows(exact: Tensor) -> Tensor:
    """The finite rows that differ from the one before, since padding repeats a row many times."""
    is_repeat = torch.isclose(exact[:, 1:], exact[:, :-1], 1e-3, 1e-5).all(2).all(0)
    is_distinct = torch.cat([torch.tensor([True]), ~is_repeat]) & exact.isfinite().all(2).all(0)
    return is_distinct.nonzero()[:, 0]


def _run_on_cpu(
    graph: Graph, read: Read, *, rounds: bool, noise: float = 0.0, seed: int = 0
) -> list[Table]:
    """For each rank, the tensors that the graph's stages make, inner ones such as `logits` too.

    Unless it `rounds`, everything stays in float32. The results of norms and projections get
    random relative errors of the size `noise`. With an even `seed` all rows get the same errors,
    as nearly equal rows do from rounding.

    The graph runs one layer at a time, so the host never holds more than one layer's weights.
    """
    ranks, stages = range(graph.replicas), stages_of(graph)
    ports = {weight: graph.weights[name] for name, weight in graph.module.named_parameters()}
    caches = {port.name for port in graph.inputs if port.name.startswith(("cache.", "state."))}
    given = [port.name for port in graph.inputs if port.name not in caches]
    given += [port.name for port in graph.outputs if port.name.startswith("experts.")]
    tables = [{name: read(name, rank) for name in given} for rank in ranks]
    # The ranks draw the same noise, so their copies of a tensor stay equal.
    generators = [torch.Generator().manual_seed(seed) for _ in ranks]

    def on_rank(stage: Stage, rank: int) -> Stage:
        weights = {
            id(weight): nn.Parameter(read(ports[weight].name, rank), requires_grad=False)
            for weight in stage.parameters()
        }
        own = copy.deepcopy(stage, weights)
        if noise:
            _add_noise(own, noise, generators[rank], is_shared=seed % 2 == 0)
        return own

    for stage in (part for whole in stages for part in split_by_layers(whole, 1)):
        blocks: Any = stage.blocks if isinstance(stage, Layers) else []
        indices = [block.attention.cache_index for block in blocks]
        needed = caches.intersection(f"{kind}.{i}" for kind in ("cache", "state") for i in indices)
        for rank, table in enumerate(tables):
            table |= {name: read(name, rank) for name in needed}
        _run_ranks([on_rank(stage, rank) for rank in ranks], tables, rounds)
        for table in tables:
            for name in needed:
                del table[name]
    return tables


def _add_noise(stage: Stage, size: float, generator: torch.Generator, is_shared: bool) -> None:
    def disturbed(module: nn.Module, inputs: Any, result: Tensor) -> Tensor:
        shape = (1, *result.shape[1:]) if is_shared else result.shape
        factors = 1 + size * torch.randn(shape, generator=generator)
        return (result * factors).to(result.dtype)

    for module in stage.modules():
        if isinstance(module, Norm | Linear):
            module.register_forward_hook(disturbed)


def _run_ranks(stages: Sequence[Stage], tables: Sequence[Table], rounds: bool) -> None:
    """Each rank runs on a thread of its own, and the threads meet at every all-reduce."""
    barrier, partials = threading.Barrier(len(stages)), dict[int, Tensor]()

    def run(rank: int) -> None:
        try:
            with torch.no_grad(), _Rank(rank, barrier, partials, rounds):
                stages[rank].compute(tables[rank])
        except threading.BrokenBarrierError:
            pass  # The rank that broke the barrier raises its own error.
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(stages), "logitpack-check") as pool:
        list(pool.map(run, range(len(stages))))


class _Rank(TorchDispatchMode):
    """Gives one rank its collectives, and computes 16-bit products in float32.

    The chip accumulates in float32 too, and the hosts of inf2 instances are slow in 16 bits.
    """

    def __init__(
        self, rank: int, barrier: threading.Barrier, partials: dict[int, Tensor], rounds: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rank, self._barrier, self._partials, self._rounds = rank, barrier, partials, rounds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "all_reduce":
            return self._all_reduce(args[0])
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if name in _PRODUCTS and func._overloadname == "default":
            product = func(*(each.float() for each in args), **kwargs)
            return product.to(args[0].dtype) if self._rounds else product
        is_narrowing = name == "_to_copy" and kwargs.get("dtype") in (torch.float16, torch.bfloat16)
        if is_narrowing and not self._rounds:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)

    def _all_reduce(self, partial: Tensor) -> Tensor:
        self._partials[self._rank] = partial
        self._barrier.wait()
        total = torch.zeros(partial.shape)
        for rank in range(self._barrier.parties):
            total += self._partials[rank]
        self._barrier.wait()  # No rank may replace its part before all have read it.
        return total.to(partial.dtype)
