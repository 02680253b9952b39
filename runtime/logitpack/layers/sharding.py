"""How weights are split over tensor-parallel ranks. Each weight names its axes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor, nn

from logitpack.layers.architecture import Architecture, DeltaNet
from logitpack.layers.quantization import Quantization

Axis = str | int  # the name of an axis that is split, or the size of one that is not
# Inferentia2 multiplies tiles of this width, and its compiler is safest with whole ones.
TILE = 128


@dataclass(frozen=True)
class Weight:
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    is_matrix: bool = False  # It multiplies its input, and is laid out [in, out].
    compute: Callable[[], Tensor] | None = None  # for tables that no checkpoint holds
    is_scale: bool = False  # It comes with an int8 matrix, and has no name in a checkpoint.

    @property
    def scale(self) -> "Weight":
        """For an int8 matrix: one factor for each output."""
        return Weight((*self.axes[:-2], self.axes[-1]), torch.float32, is_scale=True)

    @property
    def is_rounded(self) -> bool:
        """Whether `quantization` rounds it. Matrices too small to split, such as routers, stay."""
        return self.is_matrix and any(isinstance(axis, str) for axis in self.axes)

    @property
    def is_token_table(self) -> bool:
        """Whether it has a row for each token. Of the two roundings, only int4 takes those too."""
        return len(self.axes) == 2 and self.axes[0] == "vocab"


class Sharding:
    """The shapes on one of `ranks` ranks, and each rank's share of a whole weight."""

    def __init__(
        self,
        architecture: Architecture,
        ranks: int,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        pads_shards: bool = False,
        keeps_int8: bool = False,
    ) -> None:
        self.ranks, self.dtype, self.quantization = ranks, dtype, quantization
        self._pads_shards = pads_shards
        self.keeps_int8 = keeps_int8  # Rounded matrices are int8 parameters, with scales.
        self.kv_copies, heads, kv_heads = _split_heads(
            architecture.heads, architecture.kv_heads, ranks
        )
        head_dim = architecture.head_dim
        # Each axis has its whole size, and [ranks, size on a rank] indices into the whole. A
        # negative index stands for padding, which is zero.
        self._axes = {
            "heads": (architecture.heads, heads),
            "query": (architecture.heads * head_dim, _channels(heads, head_dim)),
            "key": (architecture.kv_heads * head_dim, _channels(kv_heads, head_dim)),
            "inner": (architecture.inner, _split(architecture.inner, ranks, pads_shards)),
            "vocab": (architecture.vocab, _split(architecture.vocab, ranks, pads_shards)),
            "ranks": (ranks, _partition(torch.arange(ranks), ranks)),
        }
        if mixture := architecture.mixture:
            self._axes["expert_inner"] = (mixture.inner, _split(mixture.inner, ranks, pads_shards))
        if architecture.delta_net:
            self._axes |= _delta_net_axes(architecture.delta_net, ranks)
        self._weights: dict[Tensor, Weight] = {}
        self._renamed: dict[Axis, str] = {}
        self._by_sizes = {_layer_sizes(architecture): self}

    def of_layer(self, architecture: Architecture) -> "Sharding":
        """The sharding for `Architecture.of_layer`. Its weights are declared in this one."""
        sizes = _layer_sizes(architecture)
        if sizes not in self._by_sizes:
            own = Sharding(
                architecture,
                self.ranks,
                self.dtype,
                self.quantization,
                self._pads_shards,
                self.keeps_int8,
            )
            own._weights = self._weights
            for axis in ("heads", "query", "key", "inner"):
                own._renamed[axis] = name = f"{axis}.{len(self._by_sizes)}"
                self._axes[name] = own._axes[axis]
            self._by_sizes[sizes] = own
        return self._by_sizes[sizes]

    def size(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else self._axes[axis][1].shape[1]

    def whole_size(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else self._axes[axis][0]

    def declare(self, weight: Weight) -> nn.Parameter:
        """A parameter on the meta device, with its shape on one rank."""
        shape = [self.size(axis) for axis in weight.axes]
        empty = torch.empty(shape, dtype=weight.dtype, device="meta")
        parameter = nn.Parameter(empty, requires_grad=False)
        axes = tuple(self._renamed.get(axis, axis) for axis in weight.axes)
        self._weights[parameter] = replace(weight, axes=axes)
        return parameter

    def weights_of(self, module: nn.Module) -> dict[str, Weight]:
        """Those that a back end is given, which leaves out the scales."""
        weights = {name: self._weights[parameter] for name, parameter in module.named_parameters()}
        return {name: weight for name, weight in weights.items() if not weight.is_scale}

    def shards(self, weight: Weight, whole: Tensor) -> Iterator[Tensor]:
        """Each rank's share, one at a time. A share may be a view of `whole`."""
        for rank in range(self.ranks):
            shard = whole
            for dim, axis in enumerate(weight.axes):
                if isinstance(axis, str) and self.ranks > 1:
                    indices = self._axes[axis][1][rank]
                    shard = shard.index_select(dim, indices.clamp(min=0))
                    shard.index_fill_(dim, (indices < 0).nonzero()[:, 0], 0)
            yield shard.to(weight.dtype)


def all_reduce(partial: Tensor, ranks: int) -> Tensor:
    """The sum over ranks."""
    if ranks == 1:
        return partial
    collectives = torch.ops._c10d_functional
    total: Tensor = collectives.wait_tensor(collectives.all_reduce(partial, "sum", "ranks"))
    return total


def _layer_sizes(architecture: Architecture) -> tuple[int, int, int]:
    return architecture.kv_heads, architecture.head_dim, architecture.inner


def _delta_net_axes(shape: DeltaNet, ranks: int) -> dict[str, tuple[int, Tensor]]:
    """The channels are all the queries, then the keys, then the values."""
    _, value_heads, key_heads = _split_heads(shape.value_heads, shape.key_heads, ranks)
    keys, values = _channels(key_heads, shape.key_dim), _channels(value_heads, shape.value_dim)
    key_width, value_width = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
    parts = enumerate([keys, keys, values])
    channels = torch.cat([torch.where(part < 0, -1, part + n * key_width) for n, part in parts], 1)
    return {
        "delta_key_heads": (shape.key_heads, key_heads),
        "delta_value_heads": (shape.value_heads, value_heads),
        "delta_value": (value_width, values),
        "delta_channels": (2 * key_width + value_width, channels),
    }


def _split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, Tensor, Tensor]:
    """Deal out key/value heads with their query heads, copying them where that evens the load."""
    group = heads // kv_heads

    def heads_on_a_rank(copies: int) -> int:
        return ceil(kv_heads * copies / ranks) * (ceil(group / copies) + 1)

    copies = min(range(1, group + 1), key=heads_on_a_rank)
    groups = torch.arange(heads).view(kv_heads, group)
    queries = torch.cat([_partition(members, copies) for members in groups])  # [copy, its heads]
    keys = torch.arange(kv_heads).repeat_interleave(copies)
    return copies, _partition(queries, ranks), _partition(keys, ranks)


def _split(size: int, ranks: int, pads_shards: bool) -> Tensor:
    """Consecutive shards. `pads_shards` makes them whole tiles, if that adds at most an eighth."""
    width = ceil(size / ranks)
    if pads_shards and -width % TILE <= width // 8:
        width += -width % TILE
    indices = torch.arange(ranks * width).view(ranks, width)
    return indices.where(indices < size, -1)


def _partition(items: Tensor, parts: int) -> Tensor:
    """Cut along the first axis into equal parts, padded with -1: [parts, entries in a part]."""
    padding = items.new_full((-len(items) % parts, *items.shape[1:]), -1)
    return torch.cat([items, padding]).view(parts, -1)


def _channels(heads: Tensor, head_dim: int) -> Tensor:
    """From [ranks, heads] indices of heads, the indices of those heads' channels."""
    return (heads[..., None] * head_dim + torch.arange(head_dim)).flatten(1)
