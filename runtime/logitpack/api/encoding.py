"""`encode`: the ids that the model reads for an input."""

from dataclasses import replace
from typing import Any

from logitpack.api.frontend import Frontend
from logitpack.api.pooling import Embedder
from logitpack.arguments import integer, listed, one_of
from logitpack.arrays import Ids


def encode(frontend: Frontend, given: Any, task: Any, truncate_to: Any) -> list[Ids]:
    items, truncates = listed("inputs", given), truncate_to is not None
    if truncates:
        length = integer("truncate_to", truncate_to, 1)
        longest = max(length - 1, frontend.max_length)  # `Inputs` keeps one token more than this.
        frontend = replace(frontend, inputs=replace(frontend.inputs, max_length=longest))
    if one_of("task", task, ["generate", "embed"]) == "embed":
        embedder = Embedder(frontend)
        sequences = embedder.ids(items, truncates)
        return [embedder.cut(ids, length) for ids in sequences] if truncates else sequences
    sequences = frontend.inputs.contexts(items, truncates)
    return [ids[-length:] for ids in sequences] if truncates else sequences
