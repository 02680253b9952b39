"""The graphs of a model: which stages each holds, and the tensors that pass between them."""

from collections.abc import Callable, Iterable, Sequence

import torch

from logitpack.backends.backend import Layout
from logitpack.backends.compiled import stages, views
from logitpack.layers.transformer import Transformer
from logitpack.scheduling.plan import Bucket
from logitpack_compiler.graph import Graph, Port

HEAD_ROWS = 256  # on inf2, a product with fewer rows is bound by reading the weights
TARGETS = 4  # per row of the head: the answers of a question
TOP_KS = (1, 20)  # the host finds more than these from whole logits

Ports = Sequence[Port]


class Graphs:
    """A graph's name says all that varies, so that it also serves as a key in the compile cache."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self._depth = len(model.decoder.layers)
        self._names = {weight: name for name, weight in model.named_parameters()}
        self._made: dict[str, Graph] = {}
        self.pack_rows = min(HEAD_ROWS, layout.widest)
        self.step_rows = layout.steps[-1].tokens

    def all(self, generate: bool) -> list[Graph]:
        layout, split = self._layout, self._layout.layers_per_graph
        graphs = [*self.encoder(), *self._heads(self.pack_rows)]
        for bucket in layout.buckets:
            graphs += self.context(bucket, split)
            graphs += (
                self.commit("cache", bucket.tokens),
                self.select(bucket.tokens, self.pack_rows),
            )
        if generate:
            graphs += self._heads(self.step_rows)
            graphs += [self.commit("pool", bucket.tokens) for bucket in layout.buckets]
            for bucket in layout.steps:
                graphs += *self.step(bucket), self.select(bucket.tokens, self.step_rows)
        return list(dict.fromkeys(graphs))

    def cache(self, name: str, span: Iterable[int] | None = None) -> list[Port]:
        """The last row of the path cache and of the pool takes what nothing should read."""
        layout = self._layout
        sizes = {"cache": layout.max_length + 1, "pool": layout.pool_rows + 1}
        return self._rows(name, sizes.get(name, layout.encoder_tokens), span)

    def context(self, bucket: Bucket, layers_per_graph: int | None) -> list[Graph]:
        def ports(span: range) -> tuple[Ports, Ports]:
            cached = self.cache("cache", span) if bucket.cache_rows else []
            return [*cached, *self._memory(span)], self._rows("fresh", bucket.tokens, span)

        return self._layers("context", views.ContextView, bucket, layers_per_graph, ports)

    def step(self, bucket: Bucket) -> list[Graph]:
        def ports(span: range) -> tuple[Ports, Ports]:
            pool = self.cache("pool", span)
            return [_ints("pool_spans", 3, bucket.cache_rows), *pool, *self._memory(span)], pool

        return self._layers("decode", views.StepView, bucket, self._layout.layers_per_graph, ports)

    def encoder(self) -> list[Graph]:
        if self._model.encoder is None:
            return []
        bucket, split = Bucket(self._layout.encoder_tokens, 0), self._layout.layers_per_graph
        layers = self._layers("encoder", views.EncoderView, bucket, split, lambda _: ([], []))
        remember = [stages.Remember(self._model, self._model.encoder)]
        hidden = [self._hidden(bucket.tokens)]
        return [*layers, self._graph("remember", remember, hidden, self.cache("memory"))]

    def commit(self, cache: str, tokens: int) -> Graph:
        ports = self.cache(cache)
        inputs = [_ints("cache_rows", tokens), *self._rows("fresh", tokens), *ports]
        return self._graph(
            f"commit.{cache}.{tokens}", [stages.Commit(cache, self._depth)], inputs, ports
        )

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

    def _layers(
        self,
        kind: str,
        view: type[views.StaticView],
        bucket: Bucket,
        layers_per_graph: int | None,
        ports: Callable[[range], tuple[Ports, Ports]],
    ) -> list[Graph]:
        """One graph; or the embedding apart, so that equal ranges of layers share a binary."""
        stack = (self._model.encoder if kind == "encoder" else None) or self._model.decoder
        name, every = f"{kind}.{bucket.tokens}x{bucket.cache_rows}", range(len(stack.layers))
        pack, hidden = _ints("pack", 4, bucket.tokens), self._hidden(bucket.tokens)
        embed = stages.Embed(self._model)
        if layers_per_graph is None:
            layers, (reads, writes) = (
                stages.Layers(stack, every, view, bucket.cache_rows),
                ports(every),
            )
            return [self._graph(name, [embed, layers], [pack, *reads], [hidden, *writes])]
        graphs = [self._graph(f"embed.{bucket.tokens}", [embed], [pack], [hidden])]
        for span in (
            every[first : first + layers_per_graph] for first in every[::layers_per_graph]
        ):
            layers, (reads, writes) = (
                stages.Layers(stack, span, view, bucket.cache_rows),
                ports(span),
            )
            part = f"{name}.layers{span[0]}-{span[-1]}"
            graphs.append(self._graph(part, [layers], [pack, hidden, *reads], [hidden, *writes]))
        return graphs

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

    def _memory(self, span: range) -> list[Port]:
        spans = _ints("memory_spans", 2, self._layout.encoder_tokens)
        return [spans, *self.cache("memory", span)] if self._model.encoder else []

    def _rows(self, name: str, rows: int, span: Iterable[int] | None = None) -> list[Port]:
        shape, dtype = (rows, self._model.cache_width), self._layout.dtype
        return [Port(f"{name}.{index}", shape, dtype) for index in span or range(self._depth)]

    def _hidden(self, tokens: int) -> Port:
        return _floats("hidden", tokens, self._model.architecture.width)

    def _selected(self, rows: int) -> Port:
        return _floats("selected", rows, self._model.architecture.output_width)


def _ints(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.int32)


def _floats(name: str, *shape: int) -> Port:
    return Port(name, shape, torch.float32)
