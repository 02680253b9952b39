"""The graphs of a model: which stages each holds, and the tensors that pass between them."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import torch

from logitpack.arrays import NO_ROW, Ids
from logitpack.backends.compiled import stages
from logitpack.backends.interface import HEAD_ROWS, Batch, Bucket, Fold, Layout, Phase
from logitpack.layers.architecture import Layer
from logitpack.layers.delta_rule import state_size
from logitpack.layers.transformer import Transformer
from logitpack_compiler.graph import Graph, Port

TARGETS = 4  # Each row of the head scores this many tokens, such as the answers to a question.
# By default a graph has at most this many layers. More take long to compile, or crash neuronx-cc.
MOST_LAYERS = 4
# Dense layers that repeat a longer pattern, as Gemma 3's do, may fill a graph of up to this many.
_LONGEST_PATTERN = 6
# The heads that are built. The first serves the usual call. The others also find entropies, and
# take a temperature. For a larger k, the host needs whole logits.
TOP_KS = (1, 20, 128)
INVERSE_TEMPERATURE = Port("inverse_temperature", (1,), torch.float32)
# A longer list of keys is a tensor of its own, so that smaller buckets do not have to write it.
_MOST_KEYS_IN_BATCH = 16384
_FOLD_ROWS = 256  # A fold of more rows takes several launches.
FOLD = Port("fold", (2 + _FOLD_ROWS,), torch.int32)


class Graphs:
    """Graphs of different shapes have different names, so a name is a key in the compile cache."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self._names = {weight: name for name, weight in model.named_parameters()}
        self._local = model.decoder.local_layers if layout.local else frozenset()
        self._delta_nets = {index: net.shape for index, net in model.decoder.delta_nets.items()}
        self._made: dict[str, Graph] = {}
        self._batch_port = cache(self.batch)  # Each forward asks for it.

    def all(self, decode: bool) -> list[Graph]:
        graphs = []
        for phase, bucket in self.shapes(decode):
            graphs += self.forward(phase, bucket, self._layout.layers_per_graph)
            if phase != "encoder":
                graphs += [graph for head in self.heads(bucket.tokens) for graph in head]
        return list(dict.fromkeys(graphs + self.fold()))

    def shapes(self, decode: bool) -> list[tuple[Phase, Bucket]]:
        """Every forward that the model may run."""
        return self._layout.forwards(self._model.encoder is not None, decode)

    def first_needed(self, decode: bool) -> list[Graph]:
        """What the smallest call runs. The other graphs can wait until a call needs them."""
        layout = self._layout
        if decode and layout.decode_buckets:
            return self.forward("decode", layout.decode_buckets[0], layout.layers_per_graph)
        bucket = layout.buckets[0]
        graphs = self.forward("prefill", bucket, layout.layers_per_graph)
        if self._model.encoder:
            graphs += self.forward(
                "encoder", Bucket(layout.encoder_tokens, 0), layout.layers_per_graph
            )
        return [*graphs, *(graph for head in self.first_heads() for graph in head)]

    def first_heads(self) -> list[list[Graph]]:
        """The launches of the heads that the usual call runs."""
        tokens = self._layout.buckets[0].tokens
        if self._layout.bidirectional:
            return [self.select(tokens), self.mean(tokens)]
        return [self.reduce(tokens, TOP_KS[0])]

    def binary_key(self, graph: Graph) -> Hashable:
        """Graphs with equal keys share a binary. This says so without exporting them."""
        ports = (*graph.arguments, *graph.outputs)
        shapes = tuple((port.shape, port.dtype) for port in ports)
        return graph.kind or re.sub(r"\.launch.*", "", graph.name), shapes

    def batch_parts(self, phase: Phase, bucket: Bucket) -> dict[str, tuple[int, ...]]:
        """The shapes of the parts of `batch`, in order. stages.py says what they hold."""
        tokens, local = bucket.tokens, self._layout.local
        if self._layout.bidirectional:
            return {"pack": (4, tokens), "position_and_type_ids": (2, tokens)}
        parts: dict[str, tuple[int, ...]] = {"pack": (4, tokens), "rows": (tokens,)}
        if local:
            parts["local_rows"] = (tokens,)
        if local and local.states:
            parts |= {"state_lengths": (tokens,), "states": (local.states_read(phase, bucket),)}
            if phase != "decode":
                parts["chosen"] = (tokens,)
        lengths, apart = self._key_lists(phase, bucket), self._long_lists(phase, bucket)
        return parts | {name: (4, length) for name, length in lengths.items() if name not in apart}

    def batch(self, tokens: int) -> Port:
        """Buckets of one size share it, so that they also share the embedding and the commit."""
        forwards = [("prefill", Bucket(tokens, 0)), *self.shapes(decode=True)]
        parts = (self.batch_parts(*each).values() for each in forwards if each[1].tokens == tokens)
        return _ints("batch", max(sum(map(math.prod, shapes)) for shapes in parts))

    def inputs(self, batch: Batch, bucket: Bucket) -> dict[str, Ids]:
        """All that a forward's graphs need to know, padded: `batch`, and any long lists of keys."""
        flat = np.zeros(self._batch_port(bucket.tokens).shape, np.int32)
        lists = self._long_lists(batch.phase, bucket).values()
        apart = {port.name: np.zeros(port.shape, np.int32) for port in lists}
        parts, start = dict(apart), 0
        for name, shape in self.batch_parts(batch.phase, bucket).items():
            parts[name] = flat[start : start + math.prod(shape)].reshape(shape)
            start += parts[name].size
        count, zero_row, local = len(batch.input_ids), self._layout.cache_rows, self._layout.local
        # A padding slot repeats the first token, sees only itself, and is seen from nowhere else.
        slots = np.arange(bucket.tokens)
        parts["pack"][0] = batch.input_ids[0]
        parts["pack"][1:3] = slots, slots + 1
        parts["pack"][:, :count] = batch.input_ids, *batch.own[1:]
        if batch.position_and_type_ids is not None:
            parts["position_and_type_ids"][:, :count] = batch.position_and_type_ids
            return {"batch": flat}
        written = {"rows": (batch.own.rows, zero_row)}
        read = {"cached": (batch.cached, zero_row), "encoded": (batch.encoded, zero_row)}
        if local and batch.local:
            written["local_rows"] = batch.local.rows, local.rows
            read["local"] = batch.local.cached, local.rows
        for name, (rows, zeros) in written.items():
            parts[name][:count], parts[name][count:] = rows, zeros + 1
        for name, (keys, zeros) in read.items():
            if name in parts:
                parts[name][0] = zeros
                parts[name][:, : len(keys.rows)] = keys
        if local and local.states and batch.local:
            states, has_state = batch.local.states, batch.local.states != NO_ROW
            parts["state_lengths"][:count], parts["states"][:] = (
                batch.local.state_lengths,
                local.states,
            )
            if "chosen" in parts:
                distinct, chosen = np.unique(states[has_state], return_inverse=True)
                parts["states"][: len(distinct)], parts["chosen"][:] = distinct, NO_ROW
                parts["chosen"][:count][has_state] = chosen
            else:
                parts["states"][:count][has_state] = states[has_state]
        return {"batch": flat} | apart

    def fold_inputs(self, fold: Fold) -> Iterator[Ids]:
        """What `FOLD` holds in each launch. Those after the first go on from the target."""
        local, size = self._layout.local, _FOLD_ROWS
        assert local
        source = local.states if fold.source == NO_ROW else fold.source
        for start in range(0, len(fold.rows), size):
            numbers, rows = np.full(FOLD.shape, local.rows, np.int32), fold.rows[start:][:size]
            numbers[: 2 + len(rows)] = [fold.target if start else source, fold.target, *rows]
            yield numbers

    def launches(self, tokens: int) -> list[Port]:
        """Constants that tell each launch of the head which rows of `reads` are its own.

        The launches that cover one forward thus share a binary, and one transfer to the device.
        """
        rows = min(HEAD_ROWS, tokens)
        return [_ints(f"launch.{rows}.{n}", rows) for n in range(math.ceil(tokens / rows))]

    def reads(self, tokens: int) -> Port:
        return _ints("reads", sum(port.shape[0] for port in self.launches(tokens)), 1 + TARGETS)

    def cache(self, span: Iterable[int] | None = None) -> list[Port]:
        """Two rows follow the engine's. Padding reads zeros from one, and writes to the other."""
        layout, ports = self._layout, []
        if layout.bidirectional:
            return []
        for index in self._model.decoder.cache_rows if span is None else span:
            rows = layout.local.rows if layout.local and index in self._local else layout.cache_rows
            ports += self._rows("cache", rows + 2, [index])
        return ports

    def states(self, span: Iterable[int] | None = None) -> list[Port]:
        """The recurrent states. One of zeros follows the engine's."""
        count, nets = self._layout.local.states + 1 if self._layout.local else 0, self._delta_nets
        indices = (index for index in (nets if span is None else span) if index in nets)
        return [_floats(f"state.{index}", count, state_size(nets[index])) for index in indices]

    def fold(self) -> list[Graph]:
        """The graph that writes a state, if the model has any."""
        if not (nets := self._delta_nets):
            return []
        stage, states = stages.FoldStates(list(nets), nets[min(nets)]), self.states()
        return [
            self._graph(f"fold.{_FOLD_ROWS}", [stage], [FOLD, *self.cache(nets), *states], states)
        ]

    def forward(self, phase: Phase, bucket: Bucket, layers_per_graph: int | None) -> list[Graph]:
        """The graphs that one forward runs, in order. A decoder's last commits its keys and values.

        If the layers are split, the embedding is a graph of its own, so that equal ranges of layers
        share a binary.
        """
        model, tokens = self._model, bucket.tokens
        encoder = model.encoder if phase == "encoder" else None
        stack = encoder or model.decoder
        batch, hidden = self.batch(tokens), self._hidden(tokens)
        shapes = self.batch_parts(phase, bucket)
        unpack = stages.Unpack(shapes)
        segment = bucket.segment if self._layout.bidirectional else None

        def graph(name: str, span: range, embeds: bool) -> Graph:
            blockwise = self._layout.blockwise_attention and not segment
            layers = stages.Layers(stack, span, self._local, not encoder, blockwise, segment)
            parts = [unpack, stages.Embed(model), layers] if embeds else [unpack, layers]
            used = sorted({stack.cache_indices[index] for index in span})
            reads = [batch] if embeds else [batch, hidden]
            if bucket.cache_rows or "encoded" in shapes:
                reads += [*self._long_lists(phase, bucket).values(), *self.cache(used)]
            reads += self.states(span)
            if not embeds:
                reads += self._layer_inputs(tokens, span)
            # A layer may reuse keys and values that an earlier graph has computed.
            reads += self._rows("fresh", tokens, [index for index in used if index not in span])
            written = [index for index in used if index in span and not (encoder or segment)]
            outputs = [hidden, *self._rows("fresh", tokens, written)]
            for index in span:
                if mixture := stack.layers[index].mixture:
                    outputs.append(_ints(f"experts.{index}", tokens, mixture.router.top_k))
            described = self._layers_of(phase)
            kind = phase, bucket, embeds, tuple((described[i], i in self._local) for i in span)
            return self._graph(name, parts, reads, outputs, kind)

        name, every = f"{phase}.{tokens}x{bucket.cache_rows}", range(len(stack.layers))
        if layers_per_graph is None and len(every) > MOST_LAYERS:
            layers_per_graph = _default_layers_per_graph(self._layers_of(phase))
        if layers_per_graph is None:
            graphs = [graph(name, every, embeds=True)]
        else:
            embedded = [hidden, *self._layer_inputs(tokens, every)]
            graphs = [
                self._graph(f"embed.{tokens}", [unpack, stages.Embed(model)], [batch], embedded)
            ]
            for first in every[::layers_per_graph]:
                span = every[first : first + layers_per_graph]
                graphs.append(graph(f"{name}.layers{span[0]}-{span[-1]}", span, embeds=False))
        if segment:
            return graphs
        fresh, cached = self._rows("fresh", tokens), self.cache()
        if encoder:
            cross = stages.CrossKeysAndValues(model, encoder)
            graphs.append(self._graph("cross", [cross], [hidden], fresh))
        commit = stages.Commit(list(model.decoder.cache_rows), self._local)
        inputs = [batch, *fresh, *cached]
        return [*graphs, self._graph(f"commit.{tokens}", [unpack, commit], inputs, cached)]

    def select(self, tokens: int) -> list[Graph]:
        """The last hidden states. Like the methods below, it gives a graph for each launch."""
        return self._head("select", tokens, [], "selected", self._model.architecture.output_width)

    def mean(self, tokens: int) -> list[Graph]:
        width = self._model.architecture.output_width
        return self._head("mean", tokens, [], "selected", width, first=stages.Mean)

    def logits(self, tokens: int) -> list[Graph]:
        width = self._model.sharding.size("vocab")
        return self._head("logits", tokens, [stages.Project(self._model)], "logits", width)

    def reduce(self, tokens: int, top_k: int) -> list[Graph]:
        reduce = stages.Reduce(self._model, top_k, entropy=top_k > TOP_KS[0])
        parts = [stages.Project(self._model), reduce]
        width = 3 + TARGETS + 2 * reduce.candidates
        inputs = [INVERSE_TEMPERATURE] if reduce.entropy else []
        return self._head(f"reduce.top{top_k}", tokens, parts, "summary", width, inputs)

    def heads(self, tokens: int) -> list[list[Graph]]:
        """The launches of every kind of head."""
        heads, is_encoder = [self.select(tokens)], self._layout.bidirectional
        if self._model.architecture.head_transform or not is_encoder:
            heads[:0] = [*(self.reduce(tokens, top_k) for top_k in TOP_KS), self.logits(tokens)]
        return [*heads, self.mean(tokens)] if is_encoder else heads

    def _head(
        self,
        name: str,
        tokens: int,
        parts: Sequence[stages.Stage],
        output: str,
        width: int,
        inputs: Sequence[Port] = (),
        first: type[stages.Select] = stages.Select,
    ) -> list[Graph]:
        return [
            self._graph(
                f"{name}.{tokens}.launch{n}",
                [first(self._model, launch.name), *parts],
                [self._hidden(tokens), self.reads(tokens), launch, *inputs],
                [_floats(output, *launch.shape, width)],
            )
            for n, launch in enumerate(self.launches(tokens))
        ]

    def _graph(
        self,
        name: str,
        parts: Sequence[stages.Stage],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        kind: Hashable = None,
    ) -> Graph:
        if name not in self._made:
            module = stages.Staged(parts, [p.name for p in inputs], [p.name for p in outputs])
            weights = {
                own_name: Port(self._names[weight], tuple(weight.shape), weight.dtype)
                for own_name, weight in module.named_parameters()
            }
            ranks = self._layout.tp_degree
            self._made[name] = Graph(
                name, module, tuple(inputs), tuple(outputs), weights, ranks, kind=kind
            )
        return self._made[name]

    def _key_lists(self, phase: Phase, bucket: Bucket) -> dict[str, int]:
        return self._layout.key_lists(phase, bucket, self._model.encoder is not None)

    def _long_lists(self, phase: Phase, bucket: Bucket) -> dict[str, Port]:
        return {
            name: _ints(name, 4, length)
            for name, length in self._key_lists(phase, bucket).items()
            if name in ("local", "cached") and length > _MOST_KEYS_IN_BATCH
        }

    def _layers_of(self, phase: str) -> tuple[Layer, ...]:
        whole = self._model.architecture
        return whole.encoder.layers if whole.encoder and phase == "encoder" else whole.layers

    def _rows(self, name: str, rows: int, span: Iterable[int] | None = None) -> list[Port]:
        kinds = self._model.decoder.cache_rows
        return [
            Port(f"{name}.{index}", (rows, kinds[index].width), kinds[index].dtype)
            for index in (kinds if span is None else span)
        ]

    def _layer_inputs(self, tokens: int, span: range) -> list[Port]:
        width = self._model.architecture.layer_input_width
        return [_floats(f"layer_input.{index}", tokens, width) for index in span] if width else []

    def _hidden(self, tokens: int) -> Port:
        return _floats("hidden", tokens, self._model.architecture.width)


def _default_layers_per_graph(layers: Sequence[Layer]) -> int:
    """The largest of the sizes that need the fewest binaries. Equal ranges of layers share one."""

    def binaries(size: int) -> int:
        return len({tuple(layers[first : first + size]) for first in range(0, len(layers), size)})

    is_pattern = len(set(layers)) > 1 and not any(each.routed or each.linear for each in layers)
    return min(range(_LONGEST_PATTERN if is_pattern else MOST_LAYERS, 1, -1), key=binaries)


def _ints(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.int32)


def _floats(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.float32)
