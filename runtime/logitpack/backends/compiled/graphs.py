"""The graphs of a model: which stages each holds, and the tensors that pass between them."""

from collections.abc import Iterable, Sequence

import torch

from logitpack.backends.backend import Layout
from logitpack.backends.batch import Bucket, Phase
from logitpack.backends.compiled import stages
from logitpack.layers.architecture import Layer
from logitpack.layers.transformer import Transformer
from logitpack_compiler.graph import Graph, Port

HEAD_ROWS = 256  # On inf2, a product with fewer rows is bound by reading the weights.
TARGETS = 4  # Each row of the head scores this many tokens, such as the answers to a question.
MOST_LAYERS = 4  # in a graph, by default. Larger graphs take long to compile, or crash neuronx-cc.
TOP_KS = (1, 20)  # For a larger k, the host needs whole logits.

Ports = Sequence[Port]


class Graphs:
    """A graph's name says all that varies, so that it also serves as a key in the compile cache."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self._names = {weight: name for name, weight in model.named_parameters()}
        self._made: dict[str, Graph] = {}
        self.pack_rows = min(HEAD_ROWS, layout.widest)
        self.step_rows = layout.decode_buckets[-1].tokens

    def all(self, decode: bool) -> list[Graph]:
        layout, split = self._layout, self._layout.layers_per_graph
        graphs = []
        if self._model.encoder:
            graphs += self.forward("encoder", Bucket(layout.encoder_tokens, 0), split)
        graphs += self._heads(self.pack_rows)
        for bucket in layout.buckets:
            graphs += self.forward("prefill", bucket, split)
            graphs.append(self.select(bucket.tokens, self.pack_rows))
        if decode:
            graphs += self._heads(self.step_rows)
            for bucket in layout.decode_buckets:
                graphs += self.forward("decode", bucket, split)
                graphs.append(self.select(bucket.tokens, self.step_rows))
        return list(dict.fromkeys(graphs))

    def first_needed(self, decode: bool) -> list[Graph]:
        """What the smallest call runs. The other graphs can wait until a call needs them."""
        layout, split = self._layout, self._layout.layers_per_graph
        if decode:
            return self.forward("decode", layout.decode_buckets[0], split)
        bucket, rows = layout.buckets[0], self.pack_rows
        graphs = self.forward("prefill", bucket, split)
        if self._model.encoder:
            graphs += self.forward("encoder", Bucket(layout.encoder_tokens, 0), split)
        return [*graphs, self.select(bucket.tokens, rows), self.reduce(rows, TOP_KS[0])]

    def cache(self, span: Iterable[int] | None = None) -> list[Port]:
        """Two rows follow the engine's. Padding reads zeros from one, and writes to the other."""
        return self._rows("cache", self._layout.cache_rows + 2, span)

    def forward(self, phase: Phase, bucket: Bucket, layers_per_graph: int | None) -> list[Graph]:
        """The graphs that one forward runs, in order. The last commits its keys and values.

        If the layers are split, the embedding is a graph of its own, so that equal ranges of layers
        share a binary.
        """
        model, tokens = self._model, bucket.tokens
        encoder = model.encoder if phase == "encoder" else None
        stack = encoder or model.decoder
        pack, hidden = _ints("pack", 4, tokens), self._hidden(tokens)
        keys = [_ints("cached", 4, bucket.cache_rows)] if bucket.cache_rows else []
        if model.encoder and not encoder:
            keys.append(_ints("encoded", 4, self._layout.encoder_tokens))

        def graph(name: str, span: range, embeds: bool) -> Graph:
            parts = [*[stages.Embed(model)] * embeds, stages.Layers(stack, span)]
            used = sorted({stack.cache_indices[index] for index in span})
            reads = [pack, *[hidden] * (not embeds), *keys, *(self.cache(used) if keys else [])]
            # A layer may reuse keys and values that an earlier graph has computed.
            reads += self._rows("fresh", tokens, [index for index in used if index not in span])
            written = [index for index in used if index in span and not encoder]
            return self._graph(name, parts, reads, [hidden, *self._rows("fresh", tokens, written)])

        name, every = f"{phase}.{tokens}x{bucket.cache_rows}", range(len(stack.layers))
        if layers_per_graph is None and len(every) > MOST_LAYERS:
            architecture = (encoder and model.architecture.encoder) or model.architecture
            layers_per_graph = _default_layers_per_graph(architecture.layers)
        if layers_per_graph is None:
            graphs = [graph(name, every, embeds=True)]
        else:
            graphs = [self._graph(f"embed.{tokens}", [stages.Embed(model)], [pack], [hidden])]
            for first in every[::layers_per_graph]:
                span = every[first : first + layers_per_graph]
                graphs.append(graph(f"{name}.layers{span[0]}-{span[-1]}", span, embeds=False))
        fresh, cache = self._rows("fresh", tokens), self.cache()
        if encoder:
            cross = stages.CrossKeysAndValues(model, encoder)
            graphs.append(self._graph("cross", [cross], [hidden], fresh))
        commit = stages.Commit(list(model.decoder.cache_rows))
        inputs = [_ints("rows", tokens), *fresh, *cache]
        return [*graphs, self._graph(f"commit.{tokens}", [commit], inputs, cache)]

    def select(self, tokens: int, rows: int) -> Graph:
        inputs, select = [self._hidden(tokens), _ints("slots", rows)], stages.Select(self._model)
        return self._graph(f"select.{tokens}.{rows}", [select], inputs, [self._selected(rows)])

    def logits(self, rows: int) -> Graph:
        logits = _floats("logits", rows, self._model.sharding.size("vocab"))
        return self._graph(
            f"logits.{rows}", [stages.Project(self._model)], [self._selected(rows)], [logits]
        )

    def reduce(self, rows: int, top_k: int) -> Graph:
        kept = min(top_k, self._model.sharding.size("vocab"))
        return self._graph(
            f"reduce.{rows}.top{top_k}",
            [stages.Project(self._model), stages.Reduce(top_k)],
            [self._selected(rows), _ints("targets", rows, TARGETS)],
            [
                _floats("moments", rows, 3),
                _floats("top_logits", rows, kept),
                _ints("top_ids", rows, kept),
                _floats("target_logits", rows, TARGETS),
            ],
        )

    def _heads(self, rows: int) -> list[Graph]:
        return [self.logits(rows), *(self.reduce(rows, top_k) for top_k in TOP_KS)]

    def _graph(
        self, name: str, parts: Sequence[stages.Stage], inputs: Ports, outputs: Ports
    ) -> Graph:
        if name not in self._made:
            module = stages.Staged(parts, [p.name for p in inputs], [p.name for p in outputs])
            weights = {
                own_name: Port(self._names[weight], tuple(weight.shape), weight.dtype)
                for own_name, weight in module.named_parameters()
            }
            ranks = self._layout.tp_degree
            self._made[name] = Graph(name, module, tuple(inputs), tuple(outputs), weights, ranks)
        return self._made[name]

    def _rows(self, name: str, rows: int, span: Iterable[int] | None = None) -> list[Port]:
        kinds = self._model.decoder.cache_rows
        return [
            Port(f"{name}.{index}", (rows, kinds[index].width), kinds[index].dtype)
            for index in (kinds if span is None else span)
        ]

    def _hidden(self, tokens: int) -> Port:
        return _floats("hidden", tokens, self._model.architecture.width)

    def _selected(self, rows: int) -> Port:
        return _floats("selected", rows, self._model.architecture.output_width)


def _default_layers_per_graph(layers: Sequence[Layer]) -> int:
    """The largest of the sizes that need the fewest binaries. Equal ranges of layers share one."""

    def binaries(size: int) -> int:
        return len({tuple(layers[first : first + size]) for first in range(0, len(layers), size)})

    return min(range(MOST_LAYERS, 1, -1), key=binaries)


def _ints(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.int32)


def _floats(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.float32)
