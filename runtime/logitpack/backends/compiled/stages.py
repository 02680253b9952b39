"""The parts into which a forward is cut, as modules that compute on a table of named tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from logitpack.backends.compiled.views import StaticView, Table
from logitpack.layers.transformer import Stack, Transformer
from logitpack.layers.vocabulary import summarise


class Stage(nn.Module):
    def compute(self, table: Table) -> None:
        raise NotImplementedError


class Staged(nn.Module):
    """Stages in a row, as a module with positional inputs and outputs."""

    def __init__(self, stages: Sequence[Stage], inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.stages, self.inputs, self.outputs = list(stages), inputs, outputs
        self.parts = nn.ModuleList(stages)  # registers them; the plain list keeps their type

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        table = dict(zip(self.inputs, tensors, strict=True))
        for stage in self.stages:
            stage.compute(table)
        return tuple(table[name] for name in self.outputs)


class Embed(Stage):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.embedding = model.embedding

    def compute(self, table: Table) -> None:
        table["hidden"] = self.embedding(table["pack"][0], table["pack"][3])


class Layers(Stage):
    def __init__(self, stack: Stack, span: range) -> None:
        super().__init__()
        self.positions = stack.positions
        self.blocks = nn.ModuleList(stack.layers[index] for index in span)

    def compute(self, table: Table) -> None:
        view = StaticView(table, self.positions)
        for block in self.blocks:
            table["hidden"] = block(table["hidden"], view)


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

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        self.indices = indices

    def compute(self, table: Table) -> None:
        rows = table["rows"].long()
        for index in self.indices:
            name = f"cache.{index}"
            table[name] = table[name].index_copy(0, rows, table[f"fresh.{index}"])


class Select(Stage):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.final = model.decoder.final

    def compute(self, table: Table) -> None:
        table["selected"] = self.final(table["hidden"].index_select(0, table["slots"]))


class Project(Stage):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.head = model.head

    def compute(self, table: Table) -> None:
        table["logits"] = self.head(table["selected"])


class Reduce(Stage):
    """`targets` count from the start of a shard. The host knows which rank's answer to take."""

    def __init__(self, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k

    def compute(self, table: Table) -> None:
        table |= summarise(table["logits"], self.top_k)._asdict()
        table["target_logits"] = torch.gather(table["logits"], 1, table["targets"].long())
