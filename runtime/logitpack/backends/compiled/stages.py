"""The parts into which a forward is cut, as modules that compute on a table of named tensors.

The names are those that the device knows the tensors by. `pack`, `cached`, `local` and `encoded`
are [4, keys]: the fields of `Keys`, but `pack` has token ids in place of rows. `rows` and
`local_rows` list the rows that the pack's own keys and values are written to. `states` lists the
recurrent states to read: one for each slot, or else those among which `chosen` picks. `fold` has
the source and the target of a `Fold`, and then its rows. `position_and_type_ids` is `Batch`'s.
"""

import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from logitpack.backends.compiled.view import SegmentedView, StaticView
from logitpack.layers.architecture import DeltaNet
from logitpack.layers.basic import MASK_VALUE, span_means
from logitpack.layers.delta_rule import fold
from logitpack.layers.sharding import all_reduce
from logitpack.layers.transformer import Stack, Transformer

Table = dict[str, Tensor]

_BLOCK = 64  # logits
_LOWEST = torch.finfo(torch.float32).min


class Stage(nn.Module):
    def compute(self, table: Table) -> None:
        raise NotImplementedError


class Staged(nn.Module):
    """Stages that run one after another, as a module with positional inputs and outputs."""

    def __init__(self, stages: Sequence[Stage], inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.stages, self.inputs, self.outputs = list(stages), inputs, outputs
        self.parts = nn.ModuleList(stages)  # This registers them; the plain list keeps their type.

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        table = dict(zip(self.inputs, tensors, strict=True))
        for stage in self.stages:
            stage.compute(table)
        return tuple(table[name] for name in self.outputs)


class Unpack(Stage):
    """Cuts `batch`, the one tensor that the host writes for a forward, into its named parts."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.shapes = shapes

    @property
    def lengths(self) -> dict[str, int]:
        """The number of keys in each part."""
        return {name: shape[-1] for name, shape in self.shapes.items()}

    def compute(self, table: Table) -> None:
        start = 0
        for name, shape in self.shapes.items():
            table[name] = table["batch"][start : start + math.prod(shape)].view(shape)
            start += math.prod(shape)


class Embed(Stage):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.embedding, self.layer_embedding = model.embedding, model.layer_embedding

    def compute(self, table: Table) -> None:
        others = table.get("position_and_type_ids")
        ids = table["pack"][0]
        rows = [table["pack"][3]] if others is None else list(others.unbind())
        table["hidden"] = self.embedding(ids, *rows)
        if self.layer_embedding is not None:
            inputs = self.layer_embedding(table["pack"][0], table["hidden"])
            table |= {f"layer_input.{index}": each for index, each in enumerate(inputs)}


class Layers(Stage):
    def __init__(
        self,
        stack: Stack,
        span: range,
        local: Container[int],
        is_causal: bool,
        blockwise: bool,
        segment: int | None = None,
    ) -> None:
        super().__init__()
        self.segment = segment  # Only a model that is an encoder has one.
        self.positions, self.local, self.is_causal = stack.positions, local, is_causal
        self.blockwise = blockwise  # A safer build turns it off.
        self.blocks = nn.ModuleList(stack.layers[index] for index in span)

    def compute(self, table: Table) -> None:
        view: StaticView
        if self.segment:
            view = SegmentedView(table, self.positions, self.segment)
        else:
            view = StaticView(table, self.positions, self.local, self.is_causal, self.blockwise)
        for block in self.blocks:
            table["hidden"] = block(table["hidden"], view, table.get(f"layer_input.{block.index}"))


class CrossKeysAndValues(Stage):
    """The keys and values of the encoder's output, for each decoder layer."""

    def __init__(self, model: Transformer, encoder: Stack) -> None:
        super().__init__()
        self.final = encoder.final
        self.crosses = [block.cross for block in model.decoder.layers if block.cross]
        self.parts = nn.ModuleList(self.crosses)

    def compute(self, table: Table) -> None:
        encoded = self.final(table["hidden"])
        for index, cross in enumerate(self.crosses):
            table[f"fresh.{index}"] = cross.keys_and_values(encoded)


class Commit(Stage):
    """Writes a forward's keys and values to their rows of the KV cache, in place."""

    def __init__(self, indices: Sequence[int], local: Container[int]) -> None:
        super().__init__()
        self.indices, self.local = indices, local

    def compute(self, table: Table) -> None:
        rows = {name: table[name].long() for name in dict.fromkeys(map(self.list_of, self.indices))}
        for index in self.indices:
            name, written = f"cache.{index}", rows[self.list_of(index)]
            table[name] = table[name].index_copy(0, written, table[f"fresh.{index}"])

    def list_of(self, index: int) -> str:
        """The name of the list of rows that a layer writes."""
        return "local_rows" if index in self.local else "rows"


class FoldStates(Stage):
    """Writes one state of each recurrent layer, in place."""

    def __init__(self, indices: Sequence[int], shape: DeltaNet) -> None:
        super().__init__()
        self.indices, self.shape = indices, shape

    def compute(self, table: Table) -> None:
        source, target, rows = self.unpack(table["fold"])
        for index in self.indices:
            name, tokens = f"state.{index}", table[f"cache.{index}"].index_select(0, rows)
            state = fold(self.shape, table[name].index_select(0, source), tokens)
            table[name] = table[name].index_copy(0, target, state)

    @staticmethod
    def unpack(numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return numbers[:1], numbers[1:2].long(), numbers[2:]


class Select(Stage):
    """The last hidden states of the slots that one launch of the head reads.

    A row of `reads` holds a slot and then its targets. `launch` lists the rows of this launch.
    """

    def __init__(self, model: Transformer, launch: str) -> None:
        super().__init__()
        self.final, self.launch = model.decoder.final, launch

    def compute(self, table: Table) -> None:
        reads = table["reads"].index_select(0, table[self.launch])
        table["selected"] = self.final(table["hidden"].index_select(0, reads[:, 0]))
        table["targets"] = reads[:, 1:]


class Mean(Select):
    """Averages last hidden states, so that only one row for each request leaves the device.

    A row of `reads` holds the first slot, and then the number of slots that follow it.
    """

    def compute(self, table: Table) -> None:
        reads = table["reads"].index_select(0, table[self.launch])
        states = self.final(table["hidden"])
        table["selected"] = span_means(states, reads[:, 0], reads[:, 0] + reads[:, 1])


class Project(Stage):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.transform, self.head = model.head_transform, model.head

    def compute(self, table: Table) -> None:
        table["logits"] = self.head(self.transform(table["selected"]))


class Reduce(Stage):
    """Gives `summary`, whose columns are the moments, the targets' logits, and the top k.

    Targets count from the start of a shard, and the host knows which rank's answer to take. The top
    k are logits and then token ids. Ids are float32 too, so that the host reads one tensor.

    A head that finds entropies also takes `inverse_temperature`. Only the two sums depend on it,
    since the host can scale the few logits that it reads.
    """

    def __init__(self, model: Transformer, top_k: int, entropy: bool) -> None:
        super().__init__()
        self.top_k, self.entropy = top_k, entropy
        self.first_id, self.ranks = model.head.first_id, model.sharding.ranks
        self.shard_size = model.sharding.size("vocab")
        # On one chip, reading both ranks' candidates costs less than a collective.
        self.merges = top_k > 1 and self.ranks > 2
        self.sorts = True  # A safer build turns it off.

    @property
    def candidates(self) -> int:
        """How many of the top k each rank returns."""
        return min(-(-self.top_k // self.ranks) if self.merges else self.top_k, self.shard_size)

    def compute(self, table: Table) -> None:
        logits = BlockedLogits(table["logits"])
        best, ids = logits.top(self.top_k, self.sorts)
        if self.first_id is not None:
            ids = ids + self.first_id
            if self.merges:
                rank = (self.first_id + self.shard_size // 2) // self.shard_size
                best, ids = _merge_ranks(best, ids, self.top_k, rank, self.ranks, self.sorts)
        moments = logits.moments(self.entropy, table.get("inverse_temperature"))
        columns = [moments, logits.at(table["targets"]), best, ids.float()]
        table["summary"] = torch.cat(columns, 1)


class BlockedLogits:
    """Reduces a rank's logits inside a graph, in as few passes over them as it can.

    Each row is cut into blocks. The k best logits lie in the k blocks with the largest maxima, so
    ranking and looking up targets read only a few blocks, which the chip gathers as rows.
    """

    def __init__(self, logits: Tensor) -> None:
        rows, self._width = logits.shape
        if padding := -self._width % _BLOCK:
            logits = torch.cat([logits, logits.new_full((rows, padding), MASK_VALUE)], 1)
        self._blocks = logits.view(rows, -1, _BLOCK)
        self._maxima = self._blocks.amax(2)

    def moments(self, entropy: bool, scale: Tensor | None = None) -> Tensor:
        """[rows, 3], as in `Summary`. The last column is 0 unless `entropy` is set.

        `scale` multiplies each logit's distance from the peak.
        """
        peak = self._maxima.amax(1, keepdim=True)
        below = self._blocks - peak[:, :, None]
        below = below if scale is None else below * scale
        weights = torch.exp(below)
        weighted = torch.zeros_like(peak)
        if entropy:
            weighted = _row_sums(weights * below.clamp_min(MASK_VALUE))  # 0 * -inf would be NaN.
        return torch.cat([peak, _row_sums(weights), weighted], 1)

    def top(self, k: int, sorts: bool) -> tuple[Tensor, Tensor]:
        """The k largest logits of each row, and their columns."""
        _, blocks = _largest(self._maxima, min(k, self._maxima.shape[1]), sorts)
        logits, places = _largest(self._gather(blocks).flatten(1), min(k, self._width), sorts)
        # Dividing by a power of two is exact in floating point, in which the chip may do it.
        return logits, _take(blocks, places // _BLOCK) * _BLOCK + places % _BLOCK

    def at(self, columns: Tensor) -> Tensor:
        """The logits in `columns`, which is [rows, any]."""
        is_wanted = _arange(_BLOCK, columns) == (columns % _BLOCK)[:, :, None]
        return torch.where(is_wanted, self._gather(columns // _BLOCK), 0.0).sum(2)

    def _gather(self, blocks: Tensor) -> Tensor:
        """[rows, n] indices of blocks -> [rows, n, _BLOCK] logits."""
        rows, count, _ = self._blocks.shape
        indices = blocks + _arange(rows, blocks)[:, None] * count
        return (
            self._blocks.view(-1, _BLOCK).index_select(0, indices.flatten()).view(rows, -1, _BLOCK)
        )


def _merge_ranks(
    logits: Tensor, ids: Tensor, k: int, rank: Tensor, ranks: int, sorts: bool
) -> list[Tensor]:
    """From each rank's best, find the k best of all, and give each rank an equal part of them.

    The host then reads k candidates for a row, and not k from every rank.
    """
    is_own = (_arange(ranks, rank) == rank)[:, None]
    own = torch.stack([logits, ids.float()])[:, :, None]  # [2, rows, 1, candidates]
    all_logits, all_ids = all_reduce(torch.where(is_own, own, 0.0), ranks).flatten(2)
    part = min(-(-k // ranks), logits.shape[1])
    best = _largest(all_logits, part * ranks, sorts)
    logits, places = (torch.where(is_own, x.view(len(x), ranks, -1), 0).sum(1) for x in best)
    return [logits, _take(all_ids, places)]


def _largest(x: Tensor, k: int, sorts: bool) -> tuple[Tensor, Tensor]:
    """No column comes twice, and a tie for first place goes to the lowest, unlike in `topk`.

    A large `topk` compiles to a sort. Without `sorts`, each entry takes a pass over `x` instead.
    """
    x = x.clamp_min(MASK_VALUE)
    best, where = x.max(1, keepdim=True)
    values, columns = [best], [where.int()]
    for _ in range(k - 1):
        x = torch.where(_arange(x.shape[1], x) == columns[-1], _LOWEST, x)
        best, where = x.topk(k - 1) if sorts else x.max(1, keepdim=True)
        values.append(best)
        columns.append(where.int())
        if sorts:
            break
    return torch.cat(values, 1), torch.cat(columns, 1)


def _take(x: Tensor, columns: Tensor) -> Tensor:
    """`torch.gather` along the rows of a narrow `x`, as one masked sum. Entries are below 2**24."""
    is_wanted = _arange(x.shape[1], x) == columns[:, :, None]
    return torch.where(is_wanted, x.float()[:, None], 0.0).sum(2).int()


def _row_sums(blocks: Tensor) -> Tensor:
    """Adding each block first keeps small terms from vanishing beside the running total."""
    return blocks.sum(2).sum(1, keepdim=True)


def _arange(stop: int, like: Tensor) -> Tensor:
    return torch.arange(stop, dtype=torch.int32, device=like.device)
