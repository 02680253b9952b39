"""Gated DeltaNet's recurrence, unrolled into attention over each token's ancestors.

For one head, a token has a query q, a key k, a value v, a write strength b and a log-decay g. Let
D[i, j] be the exponential of the sum of g over the tokens after j, up to and including i. Then

    u[i] = b[i] (v[i] - sum over the ancestors j of D[i, j] (k[i] . k[j]) u[j])
    output[i] = sum over i and its ancestors j of D[i, j] (q[i] . k[j]) u[j]

The update u is what the token adds to the recurrent state. A cached row holds a token's input to
the convolution, and then its k, u and g. Only the latest ancestors need rows, since `fold` sums the
others into the state after some token m:

    S = sum over m and its ancestors j of D[m, j] outer(k[j], u[j])

Their terms in the two sums above are then D[i, m] (k[i] S) and D[i, m] (q[i] S).
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from logitpack.layers.architecture import DeltaNet
from logitpack.layers.basic import MASK_VALUE, wide_matmul

# A stronger decay than this leaves as little of the state, and would only make the sums larger.
LEAST_LOG_DECAY = -32
_FORGOTTEN = -40  # No sum notices a key after this log-decay, and a CPU is slow on such numbers.
_SOLVE_BLOCK = 64
_SUM_BLOCK = 128


class DeltaInputs(NamedTuple):
    shape: DeltaNet  # of this rank's share
    projected: Tensor  # [tokens, channels]: queries, keys and values before the convolution
    convolution: Tensor  # [channels, taps]; the last tap is for the token itself
    strength: Tensor  # [tokens, value_heads]
    log_decay: Tensor  # [tokens, value_heads], from LEAST_LOG_DECAY to 0


class States(NamedTuple):
    """The recurrent states that a batch's tokens start from."""

    sums: Tensor  # float32 [states, value_heads * key_dim * value_dim]
    chosen: Tensor | None  # [tokens]: each token's state, if token i does not have state i


def state_size(shape: DeltaNet) -> int:
    return shape.value_heads * shape.key_dim * shape.value_dim


def row_sizes(shape: DeltaNet) -> list[int]:
    """The widths of the four parts of a cache row."""
    keys, values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
    return [2 * keys + values, keys, values, shape.value_heads]


class Ancestry:
    """Which keys precede each token of a batch. All of the batch's DeltaNet layers share it.

    `own` and `cached` are [3, keys]: the first slot that sees a key, the end of those slots, and
    its position. A cached key is listed after its cached ancestors, and may have new ones too.
    `state_lengths` is [slots]: a slot has the keys before that position in its state.
    """

    def __init__(
        self, own: Tensor, cached: Tensor | None, state_lengths: Tensor, taps: int
    ) -> None:
        slots = _arange(own.shape[1], own)
        listed = [own] if cached is None else [own, cached]
        # These lists have an entry for the batch's own keys, and then one for any cached keys.
        self.visible = [_sees(slots, keys) for keys in listed]
        self.nearest = [
            [_only_entry(visible & (own[2, :, None] - keys[2] == back)) for back in range(1, taps)]
            for visible, keys in zip(self.visible, listed, strict=True)
        ]
        self._own = self.visible[0].float()
        pairs = zip(self.visible, listed, strict=True)
        self.visible = [seen & (keys[2] >= state_lengths[:, None]) for seen, keys in pairs]
        if cached is not None:
            # A cached key's ancestors are the earlier keys that the first of its slots sees. They
            # are found by blocks, since a mask of all pairs of cached keys would be too large.
            blocks = _padded(cached, 1, _SUM_BLOCK).view(3, -1, _SUM_BLOCK)
            first, position = blocks[0], blocks[2, :, :, None]
            order = _arange(len(first), own)
            self._seen = _sees(slots, blocks[:, :, None]).float()  # [blocks, slots, keys]
            self._earlier = (order < order[:, None]).float()  # [blocks, blocks]
            self._first = (first[:, :, None] == slots).float()  # [blocks, keys, slots]
            self._new = (_sees(first, own) & (own[2] < position)).float()
            neighbours = blocks[:, :, None]
            self._near = (_sees(first, neighbours) & (neighbours[2] <= position)).float()

    def path_sums(self, values: list[Tensor]) -> list[Tensor]:
        """Given [keys, width] of values, each key's sum of its own and those of its ancestors."""
        own, *cached = values
        if not cached:
            return [self._own @ own]
        blocks = _padded(cached[0], 0, _SUM_BLOCK).unflatten(0, (-1, _SUM_BLOCK))
        by_block = self._seen @ blocks  # [blocks, slots, width]
        earlier = (self._earlier @ by_block.flatten(1)).view_as(by_block)
        sums = self._first @ earlier + self._near @ blocks + self._new @ own
        return [self._own @ own + by_block.sum(0), sums.flatten(0, 1)[: len(cached[0])]]


def delta_rule(
    inputs: DeltaInputs, ancestry: Ancestry, cached: Tensor | None, states: States | None
) -> tuple[Tensor, Tensor]:
    """The outputs, [tokens, value_heads * value_dim], and the tokens' rows to be cached.

    `cached` has a row for each of the ancestry's cached keys.
    """
    shape, dtype, tokens = inputs.shape, inputs.projected.dtype, len(inputs.projected)
    sizes = row_sizes(shape)
    _, key_width, value_width, heads = sizes

    def by_head(x: Tensor, count: int) -> Tensor:
        return torch.unflatten(x, 1, (count, -1)).transpose(0, 1)

    mixed = _convolve(inputs, ancestry, cached).split([key_width, key_width, value_width], 1)
    query, key = (_l2_normalised(by_head(x, shape.key_heads)) for x in mixed[:2])
    query, key = (query * shape.key_dim**-0.5).to(dtype), key.to(dtype)
    readers, own_log_decay = torch.cat([key, query], 1), inputs.log_decay.to(dtype)
    old = [] if cached is None else cached.split(sizes, 1)
    log_decays = [own_log_decay, *old[3:]]
    decays = _decays(ancestry, log_decays)

    def weights(keys: Tensor, decay: Tensor) -> Tensor:
        """[value_heads, 2, tokens, keys]: how each token's key, then its query, weighs updates."""
        products = wide_matmul(readers, keys.transpose(1, 2)).view(len(keys), 1, 2, tokens, -1)
        return (products * decay.view(len(keys), -1, 1, *decay.shape[1:])).flatten(0, 1)

    # Each of these is [value_heads, 2 * tokens, value_dim], for the keys and then the queries.
    earlier = []
    if old:
        old_weights = weights(by_head(old[1], shape.key_heads), decays[1]).flatten(1, 2)
        earlier.append(wide_matmul(old_weights, by_head(old[2], heads)))
    if states is not None:
        pairs = zip(ancestry.visible, log_decays, strict=True)
        decay = _decay(reduce(torch.add, [seen.float() @ g.float() for seen, g in pairs]))
        answers = _read_states(shape, readers, states) * decay.transpose(0, 1)[:, None, :, None]
        earlier.append(answers.flatten(1, 2))
    value, recalled = by_head(mixed[2], heads), None
    if earlier:
        predicted, recalled = reduce(torch.add, earlier).chunk(2, 1)
        value = value - predicted
    of_keys, of_queries = weights(key, decays[0]).unbind(1)
    strength = inputs.strength.transpose(0, 1)[:, :, None]
    updates = _solve(of_keys * strength, value * strength).to(dtype)
    outputs = wide_matmul(of_queries, updates)
    outputs = outputs if recalled is None else outputs + recalled
    key, updates, outputs = (x.transpose(0, 1).flatten(1) for x in (key, updates, outputs))
    return outputs, torch.cat([inputs.projected, key, updates, own_log_decay], 1)


def fold(shape: DeltaNet, state: Tensor, rows: Tensor) -> Tensor:
    """The state after the tokens whose `rows` follow `state`. Both states are [1, state size].

    A row of zeros changes nothing, so it can serve as padding.
    """
    _, keys, updates, log_decay = rows.split(row_sizes(shape), 1)
    count, heads, log_decay = len(rows), shape.value_heads, log_decay.float()
    order = _arange(count, rows)
    decays = _decay((order[:, None] < order).float() @ log_decay)  # [rows, heads]
    weighted = updates.float().view(count, heads, -1) * decays[:, :, None]
    keys = keys.float().view(count, shape.key_heads, 1, -1).permute(1, 2, 3, 0)
    added = keys @ weighted.view(count, shape.key_heads, -1, shape.value_dim).permute(1, 2, 0, 3)
    kept = state.view(heads, -1) * _decay(log_decay.sum(0))[:, None]
    total: Tensor = kept + added.reshape(heads, -1)
    return total.view(1, -1)


def _read_states(shape: DeltaNet, readers: Tensor, states: States) -> Tensor:
    """[value_heads, 2, tokens, value_dim]: each token's key and query times its state.

    `readers` is [key_heads, 2 * tokens, key_dim].
    """
    key_heads, key_dim, tokens = shape.key_heads, shape.key_dim, readers.shape[1] // 2
    sums = states.sums.view(len(states.sums), key_heads, -1, key_dim, shape.value_dim)
    if states.chosen is None:
        by_token = readers.view(key_heads, 1, 2, tokens, key_dim).permute(3, 0, 1, 2, 4)
        return (by_token.float() @ sums).flatten(1, 2).permute(1, 2, 0, 3)
    # One product reads all the states, with zeros in the place of those that are not a token's.
    is_chosen = states.chosen[:, None] == _arange(len(sums), sums)
    spread = torch.where(is_chosen[:, :, None], readers.view(key_heads, 2, tokens, 1, key_dim), 0)
    stacked = sums.to(readers.dtype).permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)
    answers = wide_matmul(spread.view(key_heads, 2 * tokens, -1), stacked)
    by_head = answers.view(key_heads, 2, tokens, -1, shape.value_dim).permute(0, 3, 1, 2, 4)
    return by_head.flatten(0, 1)


def _decay(log_decay: Tensor) -> Tensor:
    return torch.exp(torch.where(log_decay < _FORGOTTEN, MASK_VALUE, log_decay))


def _convolve(inputs: DeltaInputs, ancestry: Ancestry, cached: Tensor | None) -> Tensor:
    """The causal convolution, over each token and its nearest ancestors."""
    own, taps = inputs.projected, inputs.convolution.unbind(1)
    total = own.float() * taps[-1]
    for back, tap in enumerate(taps[-2::-1]):
        earlier = torch.zeros_like(own)
        for rows, nearest in zip((own, cached), ancestry.nearest, strict=False):
            assert rows is not None
            found, index = nearest[back]
            earlier = torch.where(found, rows.index_select(0, index)[:, : own.shape[1]], earlier)
        total = total + earlier.float() * tap
    return functional.silu(total)


def _decays(ancestry: Ancestry, log_decays: list[Tensor]) -> list[Tensor]:
    """D, as [heads, tokens, keys], from each key's g, as [keys, heads].

    D comes from differences of sums along a path, which in float32 would lose their digits as the
    path grows. So g is cut into a multiple of `step`, whose sums are exact, and a small remainder.
    """
    longest = sum(map(len, log_decays))
    step = -LEAST_LOG_DECAY * 2.0 ** (longest.bit_length() - 24)
    parts = []
    for log_decay in log_decays:
        coarse = torch.floor(log_decay.float() / step + 0.5) * step
        parts.append(torch.cat([coarse, log_decay.float() - coarse], 1))
    sums = [each.transpose(0, 1).chunk(2) for each in ancestry.path_sums(parts)]
    decays = []
    for visible, of_keys in zip(ancestry.visible, sums, strict=True):
        coarse, fine = (a[:, :, None] - b[:, None] for a, b in zip(sums[0], of_keys, strict=True))
        decays.append(torch.exp(torch.where(visible, coarse + fine, MASK_VALUE)))
    return decays


def _solve(matrix: Tensor, targets: Tensor) -> Tensor:
    """Solve (I + L) x = targets for each head, where L is `matrix` below its diagonal.

    Inferentia2 has no triangular solve. The blocks on the diagonal are inverted by doubling their
    size, and forward substitution does the rest.
    """
    count = matrix.shape[1]
    size = min(count, _SOLVE_BLOCK)
    matrix, targets = _padded(_padded(matrix, 1, size), 2, size), _padded(targets, 1, size)
    spans = [slice(start, start + size) for start in range(0, count, size)]
    blocks = torch.stack([matrix[:, span, span] for span in spans])
    columns = _arange(size, matrix)
    rows = columns[:, None]
    inverses = (rows == columns).float().expand_as(blocks)
    for half in (2**level for level in range((size - 1).bit_length())):
        # The inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in the place of C.
        is_corner = (rows - rows % (2 * half) <= columns) & (columns < rows - rows % half)
        corners = torch.where(is_corner, blocks, 0)
        inverses = inverses - (corners if half == 1 else inverses @ corners @ inverses)
    solved = inverses[0] @ targets[:, spans[0]]
    for index, span in enumerate(spans[1:], 1):
        rest = targets[:, span] - matrix[:, span, : span.start] @ solved
        solved = torch.cat([solved, inverses[index] @ rest], 1)
    return solved[:, :count]


def _l2_normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _sees(slots: Tensor, keys: Tensor) -> Tensor:
    return (keys[0] <= slots[..., None]) & (slots[..., None] < keys[1])


def _only_entry(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a mask, whether it has an entry, and that entry's column or else 0."""
    columns = torch.where(mask, _arange(mask.shape[1], mask).float(), -1).amax(1)
    return columns[:, None] >= 0, columns.clamp(min=0).int()


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    shape = list(x.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat([x, x.new_zeros(shape)], dim) if shape[dim] else x
