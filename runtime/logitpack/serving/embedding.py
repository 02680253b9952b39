"""One vector for each prompt, for every route that embeds."""

from collections.abc import Sequence

import numpy as np

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.engine.request import OutputSpec, Request
from logitpack.serving.order import Order

_LAST_LAYER = OutputSpec(hidden_layers=(None,))


async def embed(order: Order, prompts: Sequence[Ids], normalize: bool) -> Floats:
    """[prompts, width]: the last token's hidden state, after the final norm."""
    results = await order.results([Request(ids, NO_IDS, _LAST_LAYER) for ids in prompts])
    vectors: Floats = np.stack([values.hidden_states[-1, 0] for values in results])
    if normalize:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return vectors
