"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), or F(2x2, 3x3).

Each 6x6 tile of the input is taken to a basis in which convolving is elementwise, so the work is
36 matrix multiplications over the channels. OpenVINO's CPU device has no such kernel of its own.
"""

import math

import numpy as np

from ortcore.plugin import Array
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite
from ortcore_openvino.building.tensor import FLOAT, INT, Tensor, op
from ortcore_openvino.lowerings.matmul import matmul
from ortcore_openvino.table import FUSED, lowers

# By the step between tiles. These, with infinity, keep the rounding error near a direct sum's.
_POINTS = {4: np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2]), 2: np.array([0.0, 1, -1])}
# More images than fill this at once would not stay in the cache between the steps.
_BYTES_AT_ONCE = 2**21


def _evaluation(step: int, terms: int) -> Array:
    """Evaluates a polynomial of so many terms at each point, along both axes."""
    line = np.vstack([np.vander(_POINTS[step], terms, increasing=True), np.eye(terms)[-1]])
    return np.kron(line, line)


def transformed_filter(w: Array, step: int) -> Array:
    """From [outputs, inputs, 3, 3] to [elements of a tile, outputs, inputs]."""
    taps = w.reshape(-1, 9).T.astype(FLOAT)
    return (_evaluation(step, 3).astype(FLOAT) @ taps).reshape(-1, *w.shape[:2])


@lowers("WinogradConv", domain=FUSED)
def winograd_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None = None, *, pads: tuple[int, ...]
) -> Tensor:
    # The transform would spread NaN over its tile, so this has runs check for it.
    assume_finite(x)
    tile = math.isqrt(len(filters.known()))
    step = tile - 2
    batch, channels, height, width = (size or 0 for size in x.dims)
    rows, columns = height + pads[0] + pads[2] - 2, width + pads[1] + pads[3] - 2
    down, across = -(-rows // step), -(-columns // step)

    i, j, image, row, column = np.ogrid[:tile, :tile, :batch, :down, :across]
    top, left = row * step + i - pads[0], column * step + j - pads[1]
    inside = (top >= 0) & (top < height) & (left >= 0) & (left < width)
    # OpenVINO's Gather is defined to give zeros past the end, which is the padding.
    tiles = np.where(inside, (image * height + top) * width + left, batch * height * width)

    at_once = max(_BYTES_AT_ONCE // (tiles[:, :, 0].size * channels * FLOAT.itemsize), 1)
    at_once = batch if filters.known().nbytes > 2 * _BYTES_AT_ONCE else at_once
    pixels = shapes.reshape(shapes.transpose(x, 0, 2, 3, 1), [-1, channels])
    parts = [
        _convolved(pixels, tiles[:, :, start : start + at_once], filters, rows, columns)
        for start in range(0, batch, at_once)
    ]
    y = shapes.reshape(shapes.concat(parts, 0), [batch, rows, columns, -1])
    return shapes.transpose(y + bias if bias else y, 0, 3, 1, 2)


def _convolved(pixels: Tensor, tiles: Array, filters: Tensor, rows: int, columns: int) -> Tensor:
    """A row of channels for each pixel of some images, whose `tiles` are indices of `pixels`."""
    (batch, down, across), (_, outputs, channels) = tiles.shape[2:], filters.known().shape
    tile, step = len(tiles), len(tiles) - 2
    gathered = op("Gather", pixels, pixels.constant(tiles.ravel(), INT), 0)
    into = pixels.constant(np.linalg.inv(_evaluation(step, tile)).T.round(12))
    spectra = matmul(into, shapes.reshape(gathered, [tile**2, -1]))
    sums = matmul(shapes.reshape(spectra, [tile**2, -1, channels]), filters, transpose_b=True)
    patches = matmul(
        pixels.constant(_evaluation(step, step).T), shapes.reshape(sums, [tile**2, -1])
    )

    image, row, column = np.ogrid[:batch, :rows, :columns]
    place = row % step * step + column % step
    order = ((place * batch + image) * down + row // step) * across + column // step
    return shapes.take(shapes.reshape(patches, [-1, outputs]), pixels.constant(order.ravel(), INT))
