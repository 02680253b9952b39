"""One vector for each prompt, for every route that embeds."""

from collections.abc import Sequence

import numpy as np

from logitpack.api.pooling import Embedder
from logitpack.arrays import Floats, Ids
from logitpack.serving.order import Order


async def embed(order: Order, embedder: Embedder, prompts: Sequence[Ids]) -> Floats:
    """[prompts, width], as `Model.embed` gives them."""
    vectors = np.empty((len(prompts), embedder.width), np.float32)
    for first, requests in embedder.batches(prompts):
        async for output in order.outputs(requests, first.__add__, embedder.pooler):
            vectors[first + output.request] = output.values.hidden_states
    return vectors
