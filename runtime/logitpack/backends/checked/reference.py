"""What a graph should give: its own PyTorch module, run on the CPU, on the device's tensors."""

import copy
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from logitpack.backends.compiled.builds import by_layers
from logitpack.errors import Error
from logitpack_compiler.graph import Graph

_SPILL_BYTES = 2**24
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul")
_CHOICES = ("topk", "argmax", "sort")


class Expected(NamedTuple):
    outputs: dict[str, list[Tensor]]  # by name, and then by rank
    # Whether the graph picks among scores, as a router does. Rounding can tip such a choice.
    makes_choices: bool


def expected_outputs(graph: Graph, read: Callable[[str, int], Tensor]) -> Expected:
    """`read(name, rank)` fetches a tensor from the device.

    The graph runs one layer at a time, so the host never holds more than one layer's weights.
    """
    made: dict[str, list[Tensor]] = {}
    ranks, makes_choices = range(graph.replicas), False
    for part in by_layers(graph, 1):
        inputs = [
            [made[p.name][rank] if p.name in made else read(p.name, rank) for p in part.inputs]
            for rank in ranks
        ]
        weights = [{key: read(p.name, rank) for key, p in part.weights.items()} for rank in ranks]
        results, chose = _run_ranks(part.module, inputs, weights)
        makes_choices |= chose
        for port, shards in zip(part.outputs, zip(*results, strict=True), strict=True):
            made[port.name] = [spilled(shard) for shard in shards]
        del weights
    return Expected({port.name: made[port.name] for port in graph.outputs}, makes_choices)


def spilled(tensor: Tensor) -> Tensor:
    """A large tensor is moved to a temporary file, as a whole KV cache may not fit in the host."""
    if tensor.nbytes < _SPILL_BYTES:
        return tensor
    try:
        with tempfile.TemporaryFile(prefix="logitpack-") as file:
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "c")
    except OSError as error:
        raise Error(
            f"checking a binary needs temporary files about twice the size of the KV cache "
            f"({error.strerror}); set TMPDIR to a folder with more room"
        ) from error
    return torch.from_numpy(mapped).view(tensor.dtype).view(tensor.shape)


def _run_ranks(
    module: torch.nn.Module, inputs: Sequence[list[Tensor]], weights: Sequence[dict[str, Tensor]]
) -> tuple[list[tuple[Tensor, ...]], bool]:
    """Each rank runs on a thread of its own, and the threads meet at every all-reduce."""
    barrier, partials = threading.Barrier(len(inputs)), dict[int, Tensor]()
    modes = [_Rank(rank, barrier, partials) for rank in range(len(inputs))]

    def run(rank: int) -> Any:
        try:
            own = copy.deepcopy(module)  # functional_call swaps the parameters of what it is given.
            with torch.no_grad(), modes[rank]:
                return torch.func.functional_call(own, weights[rank], tuple(inputs[rank]))
        except threading.BrokenBarrierError:
            return None  # The rank that broke the barrier raises its own error.
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(inputs), "logitpack-check") as pool:
        return list(pool.map(run, range(len(inputs)))), modes[0].makes_choices


class _Rank(TorchDispatchMode):
    """Gives one rank its collectives, and computes 16-bit products in float32.

    The chip accumulates in float32 too, and the hosts of inf2 instances are slow in 16 bits.
    """

    def __init__(self, rank: int, barrier: threading.Barrier, partials: dict[int, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rank, self._barrier, self._partials = rank, barrier, partials
        self.makes_choices = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.makes_choices |= name in _CHOICES
        if name == "all_reduce":
            return self._all_reduce(args[0])
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if name in _PRODUCTS and args[0].itemsize == 2 and func._overloadname == "default":
            return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})

    def _all_reduce(self, partial: Tensor) -> Tensor:
        self._partials[self._rank] = partial
        self._barrier.wait()
        total = torch.zeros(partial.shape)
        for rank in range(self._barrier.parties):
            total += self._partials[rank]
        self._barrier.wait()  # No rank may replace its part before all have read it.
        return total.to(partial.dtype)
