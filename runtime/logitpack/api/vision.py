"""CLIP's image tower. The host cuts an image into patches, and an engine runs the layers."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from logitpack.api.images import decoded
from logitpack.arrays import NO_IDS
from logitpack.engine.client import EngineClient
from logitpack.engine.request import LAST_STATE, Request
from logitpack.errors import InputError
from logitpack.families._clip import CLASS_TOKEN, FIRST_NORM, PATCHES, POSITIONS
from logitpack.layers.architecture import Architecture


class ImageTower:
    """`preprocessing` holds the settings of transformers' image processor."""

    def __init__(
        self, client: EngineClient, architecture: Architecture, preprocessing: Mapping[str, Any]
    ) -> None:
        self.client, self._architecture, self._preprocessing = client, architecture, preprocessing
        self._decoding = threading.Lock()  # Only one image at a time is held at its full size.

    def request(self, image: Any) -> Request:
        with self._decoding:
            found = self._processor(decoded(image), return_tensors="np")["pixel_values"]
        weights = {n: torch.from_numpy(w) for n, w in self.client.checkpoint.on_host.items()}
        kernel, positions = weights[PATCHES], weights[f"{POSITIONS}.weight"]
        pixels, (tokens, width) = torch.from_numpy(found).float(), positions.shape
        with torch.autocast("cpu", enabled=False):
            grid = functional.conv2d(pixels, kernel, stride=kernel.shape[-1])[0]
        if grid.shape[1] != grid.shape[2] or grid[0].numel() != tokens - 1:
            raise InputError(
                f"preprocessing gave {list(pixels.shape[2:])} pixels, which is not the model's "
                "image_size; correct preprocessor_config.json"
            )
        states = torch.cat([weights[CLASS_TOKEN][None], grid.flatten(1).T]) + positions
        norm = weights[f"{FIRST_NORM}.weight"], weights[f"{FIRST_NORM}.bias"]
        states = functional.layer_norm(states, [width], *norm, self._architecture.norm_eps)
        ids = np.arange(tokens, dtype=np.int32)
        return Request(ids, NO_IDS, LAST_STATE, input_embeds=states.numpy())

    @cached_property
    def _processor(self) -> Any:
        """PIL does the resizing, so the results do not depend on whether torchvision is there."""
        import transformers

        if not self._preprocessing:
            raise InputError(
                "the checkpoint has no preprocessor_config.json, so it cannot embed images; "
                "save its image processor beside it"
            )
        kind = getattr(transformers, "CLIPImageProcessorPil", None)
        return (kind or transformers.CLIPImageProcessor).from_dict(dict(self._preprocessing))
