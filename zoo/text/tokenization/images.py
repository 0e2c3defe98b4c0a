"""Reading the images that messages name."""

import os
import warnings
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

_MAX_PIXELS = 2**26
# Processors scale the short side up, so a thin image would become a huge one.
_MAX_ASPECT_RATIO = 200
# Pillow opens some other formats by running an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def read_image(source: Any) -> Image.Image:
    """An upright RGB image from a PIL image or a local file. Its size is checked before it is decoded."""
    if isinstance(source, Image.Image):
        return _decode(source, "the image")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"an image must be a PIL image or a file's path, not {source!r:.80}")
    if "://" in str(source) or str(source).startswith("data:"):
        raise ValueError(f"{source!r:.80} is a URL, and none is fetched; give a PIL image or a file's path")
    path = Path(os.path.expanduser(source))
    if not path.is_file():
        raise FileNotFoundError(f"there is no image file {path}")
    with _open(path) as image:
        return _decode(image, str(path))


def _open(path: Path) -> Image.Image:
    """Reads only the file's header."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is past the limit of {_MAX_PIXELS} pixels: {error}") from None
    except Exception as error:  # a damaged file can raise anything
        raise OSError(f"{path} cannot be read as an image ({', '.join(_FORMATS)}): {error}") from None


def _decode(image: Image.Image, name: str) -> Image.Image:
    width, height = image.size
    if not 0 < width * height <= _MAX_PIXELS:
        raise ValueError(f"{name} is {width} x {height}, but must have from 1 to {_MAX_PIXELS} pixels")
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"{name} is {width} x {height}, past the limit of {_MAX_ASPECT_RATIO} to 1 for its sides"
        )
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        raise OSError(f"{name} cannot be decoded: {error}") from None
