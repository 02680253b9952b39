"""One vector for each prompt, for every route that embeds."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitpack.api.pooling import CALL_IMAGES, Embedder
from logitpack.arguments import each_request, numbered
from logitpack.arrays import Floats, Ids
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.serving.order import Order


async def embed(order: Order, embedder: Embedder, prompts: Sequence[Ids]) -> Floats:
    """[prompts, width], as `Model.embed` gives them."""
    vectors = np.empty((len(prompts), embedder.width), np.float32)
    for first, requests in embedder.batches(prompts):
        async for output in order.outputs(requests, first.__add__, embedder.pooler):
            vectors[first + output.request] = output.values.hidden_states
    return vectors


async def embed_images(order: Order, model: Model, encoded: Sequence[Any]) -> Floats:
    """Each image is a file's bytes in base64. A worker thread steps the image tower's engine."""

    def part(places: range) -> Floats:
        with numbered(places):
            return model.embed(each_request(_image_bytes, (encoded[index] for index in places)))

    parts = []
    for first in range(0, len(encoded), CALL_IMAGES):
        order.require_client()
        parts.append(await asyncio.to_thread(part, range(len(encoded))[first:][:CALL_IMAGES]))
    return np.concatenate(parts)


def _image_bytes(encoded: Any) -> bytes:
    try:
        return base64.b64decode("".join(str.splitlines(encoded)), validate=True)
    except (TypeError, ValueError):
        raise InputError(
            "an image must be a file's bytes in base64; this server fetches no address and opens "
            "no path"
        ) from None
