"""Reads the images that callers give, within limits that are checked before any is decoded."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from logitpack.errors import InputError

MAX_PIXELS = 50_000_000
# Preprocessing enlarges the short side first, so a thin image would become a huge one.
MAX_ASPECT_RATIO = 100
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"the image is over the limit of {MAX_PIXELS:,} pixels; scale it down"


def is_image(item: Any) -> bool:
    """A string is always text, and never a path or an address."""
    return isinstance(item, Image.Image | bytes | os.PathLike)


def decoded(given: Image.Image | bytes | os.PathLike[str]) -> Image.Image:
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
