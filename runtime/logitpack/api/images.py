"""Reads the images that callers give, and turns each into the input of an image tower."""

import io
import os
import threading
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from logitpack.arrays import NO_IDS, Floats
from logitpack.engine.request import LAST_STATE, Request
from logitpack.errors import InputError
from logitpack.families.family import PatchEmbedding

# These limits are checked before an image is decoded.
MAX_PIXELS = 50_000_000
# Preprocessing enlarges the short side first, so a thin image would become a huge one.
MAX_ASPECT_RATIO = 100
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"the image is over the limit of {MAX_PIXELS:,} pixels; scale it down"


def is_image(item: Any) -> bool:
    """A string is always text, and never a path or an address."""
    return isinstance(item, Image.Image | bytes | os.PathLike)


def _decoded(given: Image.Image | bytes | os.PathLike[str]) -> Image.Image:
    """A file is turned upright as its EXIF data says, as in transformers' `load_image`."""
    if isinstance(given, os.PathLike) and not os.path.isfile(given):
        raise InputError(f"there is no file {os.fspath(given)!r:.200}; check the path")
    try:
        if isinstance(given, Image.Image):
            _check_size(given)
            given.load()
            return given
        source = io.BytesIO(given) if isinstance(given, bytes) else Path(given)
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(source, formats=_FORMATS)
        with image:
            _check_size(image)
            return ImageOps.exif_transpose(image) or image.copy()
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InputError(
            f"it is not an image in one of {', '.join(_FORMATS)}; convert it"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"the image cannot be read ({error!s:.100}); save it again") from None


def _check_size(image: Image.Image) -> None:
    short, long = sorted(image.size)
    if short * long > MAX_PIXELS:
        raise InputError(_TOO_LARGE)
    if not short or long > MAX_ASPECT_RATIO * short:
        raise InputError(
            f"the image is {image.width} by {image.height} pixels, but one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other; crop it"
        )


class ImageInputs:
    """Makes the requests of a tower that reads images."""

    def __init__(self, embedding: PatchEmbedding, preprocessing: Mapping[str, Any]) -> None:
        """`preprocessing` holds the settings of transformers' image processor."""
        self._embedding, self._preprocessing = embedding, preprocessing
        self._decoding = threading.Lock()  # Only one image at a time is held at its full size.

    def request(self, on_host: Mapping[str, Floats], image: Any) -> Request:
        with self._decoding:
            pixels = self._processor(_decoded(image), return_tensors="np")["pixel_values"]
        weights = {name: torch.from_numpy(weight) for name, weight in on_host.items()}
        with torch.autocast("cpu", enabled=False):
            states = self._embedding.embed(weights, torch.from_numpy(pixels).float())
        ids = np.arange(len(states), dtype=np.int32)
        return Request(ids, NO_IDS, LAST_STATE, position=0, input_embeds=states.numpy())

    @cached_property
    def _processor(self) -> Any:
        """PIL does the resizing, so the results do not depend on whether torchvision is there."""
        import transformers

        if not self._preprocessing:
            raise InputError(
                "the checkpoint has no preprocessor_config.json, so it cannot embed images; "
                "save its image processor beside it"
            )
        name = self._embedding.processor  # transformers 5 names the class that uses PIL apart.
        processor = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
        return processor.from_dict(dict(self._preprocessing))
