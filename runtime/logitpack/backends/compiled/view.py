"""What the layers of a graph see of a forward: its masks and the KV cache, in static shapes.

stages.py says what the table's entries hold. Attention takes its softmax over one block of keys at
a time, so that its working memory does not grow with the keys. The chip has no loops, so the blocks
are unrolled.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from logitpack.backends.interface import Bucket
from logitpack.backends.key_blocks import (
    AttentionShape,
    cached_list,
    floats_per_pair,
    query_block_size,
    segment_query_block_size,
)
from logitpack.layers.architecture import Layer
from logitpack.layers.attention import (
    AttentionMask,
    KeysAndValues,
    RunningSoftmax,
    to_cache_rows,
)
from logitpack.layers.delta_rule import Ancestry, DeltaInputs, States, delta_rule
from logitpack.layers.positions import Positions, rotate


class StaticView:
    """The `View` of one forward inside a graph, where masks are built by comparison.

    The KV cache is only read here. New keys and values leave as `fresh.N`, to be committed.
    """

    def __init__(
        self,
        table: dict[str, Tensor],
        positions: Positions,
        local: Container[int],
        is_causal: bool,
        blockwise: bool,
    ) -> None:
        self._table, self._positions, self._local = table, positions, local
        self._is_causal, self._blockwise = is_causal, blockwise
        pack = table["pack"]
        self._tokens = tokens = pack.shape[1]
        self._angles = positions.angles_at(pack[3])
        self.gains = positions.gains_at(pack[3])
        self._slots = torch.arange(tokens, dtype=torch.int32, device=pack.device)[:, None]
        self._query_blocks = _cut(tokens, query_block_size(tokens))
        self._has_bias = positions.slopes is not None or positions.weight is not None
        # The masks that layers share, by a list's name and the bounds of the queries and keys.
        self._masks: dict[tuple[str, int, int, int, int], AttentionMask] = {}
        self._ancestry: Ancestry | None = None  # The graph's first DeltaNet layer makes it.

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return x

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if key is not None and value is not None:
            key = rotate(key, self._angles[layer.rotary]) if layer.rotary else key
            self._table[f"fresh.{index}"] = to_cache_rows(key, value)
        index = index if layer.kv_source is None else layer.kv_source
        if layer.rotary:
            angles = self._angles[layer.rotary]
            if layer.rotary.dims == query.shape[2]:
                # Scaled sines and cosines scale the queries, with no further pass or rounding.
                angles, layer = angles * layer.scale, replace(layer, scale=1.0)
            query = rotate(query, angles)
        names = [name for name in ("pack", cached_list(index, self._local)) if name in self._table]
        return self._attend(index, layer, query, names, sinks)

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return self._attend(index, layer, query, ["encoded"], None)

    def delta_rule(self, index: int, inputs: DeltaInputs) -> Tensor:
        table = self._table
        keys = rows = None
        if "local" in table:
            keys, rows = table["local"][1:], self._gather(index, table["local"])
        if self._ancestry is None:
            own, lengths = table["pack"][1:], table["state_lengths"]
            self._ancestry = Ancestry(own, keys, lengths, inputs.shape.taps)
        states = States(
            table[f"state.{index}"].index_select(0, table["states"]), table.get("chosen")
        )
        outputs, table[f"fresh.{index}"] = delta_rule(inputs, self._ancestry, rows, states)
        return outputs

    def top_experts(self, index: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The choice leaves the graph as `experts.N`, since rounding can tip a close one.

        When the CPU checks a binary, it is given the binary's choice under that name. It then
        follows that choice, and leaves its own logits in `router.N` to judge the choice by.
        """
        name = f"experts.{index}"
        if name in self._table:
            self._table[f"router.{index}"] = logits
            chosen = self._table[name].long().clamp(0, logits.shape[1] - 1)
            return logits.gather(1, chosen), chosen
        best, chosen = logits.topk(k)
        self._table[name] = chosen.int()
        return best, chosen

    def _attend(
        self, index: int, layer: Layer, query: Tensor, names: list[str], sinks: Tensor | None
    ) -> Tensor:
        """Attend to the keys in the lists with these `names`."""
        is_cross, (_, heads, head_dim) = "encoded" in names, query.shape
        lengths = {name: self._table[name].shape[1] for name in names}
        stored = self._table[f"cache.{index}" if is_cross else f"fresh.{index}"]
        shape = AttentionShape(
            self._tokens,
            list(lengths.values()),
            heads if is_cross else floats_per_pair(heads, self._positions),
            stored.shape[1] * stored.dtype.itemsize,
        )
        is_cut = self._blockwise and shape.needs_blocks
        size = shape.key_block_size if is_cut else max(shape.keys)
        skips_keys = self._is_causal and not is_cross
        blocks = self._query_blocks if is_cut or skips_keys else [slice(0, self._tokens)]
        softmaxes = [RunningSoftmax(query[block], layer, sinks) for block in blocks]
        # The first step takes the first block of each list, so short lists need only one.
        cuts = [[(name, span) for span in _cut(count, size)] for name, count in lengths.items()]
        steps = [[cut[0] for cut in cuts], *([each] for cut in cuts for each in cut[1:])]
        latest: list[RunningSoftmax] = []  # These took the last step.
        for step in steps:
            parts: list[list[tuple[KeysAndValues, AttentionMask]]] = [[] for _ in blocks]
            for name, span in step:
                keys = self._table[name][:, span]
                keys = _after(latest, keys) if latest else keys
                rows = stored[span] if name == "pack" else self._gather(index, keys)
                shares_masks = not is_cut or (
                    not self._has_bias and shape.shares_masks(lengths[name])
                )
                # Every operator takes time to export, so blocks of queries share what they can.
                whole, fields = KeysAndValues.of(rows, head_dim), keys.unbind()
                for block, own in zip(blocks, parts, strict=True):
                    seen = slice(span.start, min(span.stop, self._keys_seen(name, block)))
                    if (count := seen.stop - seen.start) <= 0:
                        continue
                    if shares_masks:
                        mask = self._shared_mask(name, block, seen)
                    else:
                        visible = fields if seen == span else keys[:, :count].unbind()
                        mask = self._mask(name, block, visible, layer.window is not None)
                    part = whole if seen == span else KeysAndValues.of(rows[:count], head_dim)
                    own.append((part, mask))
            latest = [softmax for softmax, own in zip(softmaxes, parts, strict=True) if own]
            for softmax, own in zip(latest, filter(None, parts), strict=True):
                softmax.add(own)
        return torch.cat([softmax.result() for softmax in softmaxes])

    def _keys_seen(self, name: str, block: slice) -> int:
        """How many of a list's keys the queries in `block` attend to. No slot sees a later one."""
        stop: int = block.stop
        return stop if name == "pack" and self._is_causal else self._table[name].shape[1]

    def _gather(self, index: int, keys: Tensor) -> Tensor:
        return self._table[f"cache.{index}"].index_select(0, keys[0])

    def _shared_mask(self, name: str, block: slice, span: slice) -> AttentionMask:
        place = name, block.start, block.stop, span.start, span.stop
        if place not in self._masks:
            keys = self._table[name][:, span].unbind()
            self._masks[place] = self._mask(name, block, keys, has_window=True)
        return self._masks[place]

    def _mask(
        self, name: str, block: slice, keys: Sequence[Tensor], has_window: bool
    ) -> AttentionMask:
        """For the queries in `block`, and the four fields of some keys of the list `name`."""
        slots = self._slots[block]
        visible = (keys[1] <= slots) & (slots < keys[2])
        if name == "encoded" or not (has_window or self._has_bias):
            return AttentionMask(visible)
        distances = self._table["pack"][3, block, None] - keys[3]
        return AttentionMask(visible, distances, self._positions.bias(distances))


class SegmentedView(StaticView):
    """The view of an encoder's pack, in which no request crosses from one segment to the next.

    All segments attend at once, as if each had heads of its own. A request's tokens are
    consecutive, so the distance between two of them is that between their slots. Windows and biases
    are therefore the same in every segment, and a block of queries skips the keys beyond a window.
    """

    def __init__(self, table: dict[str, Tensor], positions: Positions, segment: int) -> None:
        super().__init__(table, positions, (), is_causal=False, blockwise=False)
        self._segment = segment
        self._whole_masks: dict[int | None, AttentionMask] = {}  # by window

    def _attend(
        self, index: int, layer: Layer, query: Tensor, names: list[str], sinks: Tensor | None
    ) -> Tensor:
        (tokens, heads, head_dim), length = query.shape, self._segment
        count, floats = tokens // length, floats_per_pair(heads, self._positions)
        rows = self._table[f"fresh.{index}"].view(count, length, 2, -1, head_dim)
        keys = rows[:, :, 0].permute(0, 2, 3, 1).flatten(0, 1)
        values = rows[:, :, 1].transpose(1, 2).flatten(0, 1)
        query = query.view(count, length, heads, head_dim).transpose(0, 1).flatten(1, 2)
        sinks = None if sinks is None else torch.cat([sinks] * count)
        spans = self._table["pack"][1:3].view(2, count, 1, 1, length)
        softmaxes: list[RunningSoftmax] = []
        blocks = _cut(length, segment_query_block_size(Bucket(tokens, length), floats))
        for block in blocks:
            reach = (layer.window or length) - 1
            seen = slice(max(block.start - reach, 0), min(block.stop + reach, length))
            if len(blocks) > 1 or not (mask := self._whole_masks.get(layer.window)):
                mask = self._segment_mask(spans[..., seen], block, seen, layer.window)
                self._whole_masks[layer.window] = mask
            own = _after(softmaxes[-1:], query[block]) if softmaxes else query[block]
            softmaxes.append(RunningSoftmax(own, replace(layer, window=None), sinks))
            softmaxes[-1].add([(KeysAndValues(keys[..., seen], values[:, seen]), mask)])
        mixed = torch.cat([softmax.result() for softmax in softmaxes])
        return mixed.view(length, count, -1).transpose(0, 1).reshape(tokens, -1)

    def _segment_mask(
        self, spans: Tensor, block: slice, seen: slice, window: int | None
    ) -> AttentionMask:
        """`spans` has the first and the end slot that see each of the keys in `seen`."""
        slots = self._slots.view(-1, 1, self._segment, 1)[:, :, block]
        visible = (spans[0] <= slots) & (slots < spans[1])
        distances = self._slots[block] - self._slots[seen, 0]
        if window is not None:
            visible = visible & ((distances < window) & (distances > -window))
        return AttentionMask(visible, bias=self._positions.bias(distances))


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _after(softmaxes: Sequence[RunningSoftmax], x: Tensor) -> Tensor:
    """`x` unchanged, but as a value that depends on all that `softmaxes` have taken so far.

    A compiler may order independent work as it likes, and XLA would gather every block and compute
    all the scores first. The number that is added is 0, even after a NaN.
    """
    magnitude = reduce(torch.add, [softmax.magnitude() for softmax in softmaxes])
    return x + (magnitude < 0).to(x.dtype)
