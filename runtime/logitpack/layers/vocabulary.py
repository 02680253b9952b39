"""The embedding and the head. Each rank holds a consecutive shard of the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.layers.architecture import Architecture
from logitpack.layers.basic import (
    ACTIVATIONS,
    MASK_VALUE,
    Linear,
    Norm,
    Replaceable,
    declare_matrix,
    optional_norm,
    soft_cap,
    wide_matmul,
)
from logitpack.layers.sharding import Axis, Sharding, Weight, all_reduce


def _declare_first_id(sharding: Sharding) -> nn.Parameter | None:
    """A graph cannot ask which rank it runs on, so each is given where its share starts."""
    if sharding.ranks == 1:
        return None
    first_ids = torch.arange(sharding.ranks) * sharding.size("vocab")
    return sharding.declare(Weight(("ranks",), torch.int32, compute=first_ids.clone))


class Table(Replaceable):
    def __init__(self, sharding: Sharding, rows: Axis, width: int) -> None:
        super().__init__()
        self.ranks = sharding.ranks
        self.weight = sharding.declare(Weight((rows, width), sharding.dtype))
        self.first_id = _declare_first_id(sharding) if rows == "vocab" else None
        self.kernel = "table"

    def forward(self, ids: Tensor) -> Tensor:
        if self.first_id is None:
            return self.weight.index_select(0, ids).float()
        local = ids - self.first_id
        held = local.clamp(0, self.weight.shape[0] - 1)  # An index out of range faults.
        rows = torch.where((local == held)[:, None], self.weight.index_select(0, held), 0.0)
        return all_reduce(rows, self.ranks).float()


class Embedding(nn.Module):
    def __init__(self, architecture: Architecture, sharding: Sharding) -> None:
        super().__init__()
        width, narrow = architecture.width, architecture.embedding_width
        self.scale = architecture.embedding_scale
        self.tokens = Table(sharding, "vocab", narrow or width)
        self.projection = Linear(sharding, narrow, width) if narrow else nn.Identity()
        learned = architecture.learned_positions
        self.positions = Table(sharding, architecture.position_rows, width) if learned else None
        types = architecture.token_types
        self.types = Table(sharding, types, width) if types else None
        self.norm = optional_norm(architecture.embedding_norm, architecture, sharding)

    def forward(self, ids: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """Without `types`, every token has the first type."""
        hidden: Tensor = self.projection(self.tokens(ids)).float()
        hidden = hidden if self.scale == 1 else hidden * self.scale
        if self.types is not None:
            hidden = hidden + self.types(torch.zeros_like(ids) if types is None else types)
        hidden = hidden if self.positions is None else hidden + self.positions(positions)
        normed: Tensor = self.norm(hidden)
        return normed


class HeadTransform(nn.Module):
    """What a masked language model does to a last hidden state, before the head reads it."""

    def __init__(self, architecture: Architecture, sharding: Sharding) -> None:
        super().__init__()
        assert architecture.head_transform
        width, self.activation = architecture.output_width, architecture.head_transform
        self.dense = Linear(sharding, width, width, "head_transform" in architecture.biases)
        self.norm = Norm(architecture, sharding, width)

    def forward(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.norm(ACTIVATIONS[self.activation](self.dense(hidden).float()))
        return normed


class Head(Replaceable):
    def __init__(self, architecture: Architecture, sharding: Sharding) -> None:
        super().__init__()
        self.vocab = architecture.vocab
        self.scale, self.cap = architecture.logit_scale, architecture.logit_cap
        self.weight, self.int8 = declare_matrix(sharding, architecture.output_width, "vocab")
        biased = "head" in architecture.biases
        self.bias = sharding.declare(Weight(("vocab",), torch.float32)) if biased else None
        self.first_id = _declare_first_id(sharding)
        self.is_tied = False
        self.kernel = "head"  # It computes the scale, the bias and the cap.

    def tie(self, table: Table) -> None:
        """Multiply by the embedding's table, [vocabulary, width], in place of its own weight."""
        assert self.int8 is None
        self.weight, self.is_tied, self.kernel = table.weight, True, None

    def forward(self, hidden: Tensor, columns: slice | None = None) -> Tensor:
        """Float32 logits for this rank's share of the vocabulary, or for some `columns` of it."""
        weight = self.weight.mT if self.is_tied else self.weight
        weight = weight if columns is None else weight[:, columns]
        hidden = hidden if self.scale == 1 else hidden * self.scale
        if self.int8 is not None:  # Only compiled graphs keep int8, and they take all columns.
            logits: Tensor = self.int8(hidden, weight)
        elif weight.is_cuda:  # Widening first would give up the tensor cores.
            logits = (hidden.to(weight.dtype) @ weight).float()
        elif self.is_tied:  # Unlike `wide_matmul`, this compiles with no transpose of the table.
            logits = functional.linear(hidden.to(weight.dtype).float(), weight.mT.float())
        else:
            logits = wide_matmul(hidden, weight)
        if self.bias is not None:
            logits = logits + (self.bias if columns is None else self.bias[columns])
        logits = soft_cap(logits, self.cap)
        if self.first_id is None:
            return logits
        ids = torch.arange(weight.shape[1], dtype=torch.int32, device=weight.device) + self.first_id
        return torch.where(ids < self.vocab, logits, MASK_VALUE)


class Summary(NamedTuple):
    """What the host needs of a share of the logits. Ids count from the start of the share."""

    moments: Tensor  # [rows, 3]: the peak p, the sum of exp(l - p), that of exp(l - p) * (l - p)
    top_logits: Tensor  # [rows, k], best first
    top_ids: Tensor


def summarise(logits: Tensor, top_k: int) -> Summary:
    """`top_k` is at least 1, and ties for first place go to the lowest id."""
    peak, best = logits.max(-1, keepdim=True)
    below = logits - peak
    weights = torch.exp(below)
    weighted = weights * below.clamp_min(MASK_VALUE)  # 0 * -inf would be NaN.
    sums = [weights.sum(-1, keepdim=True), weighted.sum(-1, keepdim=True)]
    first = Summary(torch.cat([peak, *sums], 1), peak, best.to(torch.int32))
    return with_runners_up(first, logits, top_k)


def with_runners_up(first: Summary, logits: Tensor, top_k: int) -> Summary:
    """Extend a summary that holds only the best logit to the best `top_k`."""
    moments, peak, best = first
    runners_up = min(top_k, logits.shape[1]) - 1
    if runners_up == 0:
        return first
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    rest, rest_ids = torch.where(ids == best, MASK_VALUE, logits).topk(runners_up)
    return Summary(moments, torch.cat([peak, rest], 1), torch.cat([best, rest_ids.int()], 1))
