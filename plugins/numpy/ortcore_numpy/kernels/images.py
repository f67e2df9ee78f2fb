"""ImageDecoder, through Pillow if it is installed."""

import importlib.util
import io

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, check_choice
from ortcore_numpy.table import register

# Only the standard's formats: for some others Pillow starts an external program.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _needs_pillow(node: ir.Node) -> str | None:
    if importlib.util.find_spec("PIL"):
        return None
    return "ImageDecoder needs Pillow: install ortcore with the `images` extra"


@register("ImageDecoder", since=20, check=_needs_pillow)
def image_decoder(stream: Array, *, pixel_format: str = "RGB") -> Array:
    """[height, width, channels], which is empty if the stream cannot be decoded."""
    from PIL import Image

    check_choice("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    is_gray = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as opened:
            image: Image.Image = opened
            if image.mode.startswith("I"):  # Pillow would clip 16-bit samples, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.array(image.convert("L" if is_gray else "RGB"))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return np.empty((0, 0, 1 if is_gray else 3), np.uint8)
    if is_gray:
        return pixels[..., None]
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
