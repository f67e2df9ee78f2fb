"""The double of cuDNN's fixed-function interface."""

import ctypes
import math

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.plugins.cuda.double import machine
from tests.plugins.cuda.double.libraries import (
    MAX_GRID,
    LibraryDouble,
    read,
    require,
    tensor,
    widened,
    write,
)

_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 9: ml_dtypes.bfloat16}
_FMA_MATH = 3
# The workspace of each algorithm that works: implicit GEMM, precomputed, and Winograd.
_WORKSPACES = {0: 0, 1: 700, 6: 3000}
_WINOGRAD = 6


def _ints(address, count):
    return read(ctypes.c_int, address, count)


def _windows(x, kernel, pads, strides, dilations):
    """[N, C, *output, *kernel]"""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads, pads)])
    spans = [(k - 1) * dilation + 1 for k, dilation in zip(kernel, dilations)]
    windows = sliding_window_view(padded, spans, range(2, x.ndim))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def _filtered(windows, w):
    """[N, *output, M]. Not by `tensordot`, in which a lone weight of zero turns NaN into 0."""
    rows = np.moveaxis(windows, 1, w.ndim - 1)
    return rows.reshape(*rows.shape[: w.ndim - 1], -1) @ w.reshape(len(w), -1).T


def _as_tiles(result):
    """Winograd's algorithm rounds all the outputs of a 4 by 4 tile at the size of the largest."""
    for row, column in np.ndindex(*(-(-size // 4) for size in result.shape[-2:])):
        tile = result[..., 4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        peak = abs(tile).max((-2, -1), keepdims=True)
        tile[...] = (tile + peak) - peak
    return result


class Cudnn(LibraryDouble):
    STATUSES = {"NOT_SUPPORTED": 3000, "ALLOC_FAILED": 4004, "EXECUTION_FAILED": 5000}  # noqa: RUF012

    def _update(self, address, **fields):
        vars(self.objects[address]).update(fields)

    def cudnnCreate(self, target):
        self.create(target, stream=0, fastest=[1, _WINOGRAD])

    def cudnnSetStream(self, handle, stream):
        self._update(handle, stream=stream or 0)

    def cudnnSetTensorNdDescriptor(self, address, kind, rank, shape, strides):
        shape, strides = _ints(shape, rank), _ints(strides, rank)
        require(rank in (4, 5) and min(*shape, *strides) > 0, "an unsupported tensor")
        self._update(address, dtype=_TYPES[kind], shape=shape, strides=strides)

    def cudnnSetFilterNdDescriptor(self, address, kind, layout, rank, shape):
        shape = _ints(shape, rank)
        order = [0, *range(2, rank), 1] if layout == 1 else list(range(rank))
        strides = [
            math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(rank)
        ]
        self._update(address, dtype=_TYPES[kind], shape=shape, strides=strides)

    def cudnnSetConvolutionNdDescriptor(self, address, rank, pads, strides, dilations, mode, kind):
        require(mode == 1 and kind in (0, 1), "ONNX correlates, in at least float32")
        lists = {"pads": pads, "strides": strides, "dilations": dilations}
        self._update(address, groups=1, math=0, **{k: _ints(v, rank) for k, v in lists.items()})

    def cudnnSetConvolutionGroupCount(self, address, groups):
        self._update(address, groups=groups)

    def cudnnSetConvolutionMathType(self, address, math):
        self._update(address, math=math)

    def _report(self, algorithms, wanted, count, results):
        records = (ctypes.c_int * 12 * wanted).from_address(results)
        for record, algorithm in zip(records, algorithms):
            record[:2] = algorithm, 0 if algorithm in _WORKSPACES else 3000
        write(ctypes.c_int, count, min(wanted, len(algorithms)))

    def cudnnGetConvolutionForwardAlgorithm_v7(self, handle, x, w, operation, y, *results):
        self.get(handle, x, w, operation, y)
        self._report([6, 1, 0, 3], *results)

    def cudnnFindConvolutionForwardAlgorithmEx(self, handle, xd, x, wd, w, operation, yd, y, *rest):
        for address, described in ((x, xd), (w, wd), (y, yd)):
            machine.current.check_range(
                *self._tensor(address, described)[1], machine.current.thread.device
            )
        machine.current.wait("search", machine.current.streams[self.objects[handle].stream])
        # Timings vary, so the two fastest change places from one search to the next.
        handle = self.objects[handle]
        handle.fastest.reverse()
        self._report([*handle.fastest, 0, 3], *rest[:3])

    def cudnnGetConvolutionForwardWorkspaceSize(self, handle, x, w, operation, y, algorithm, size):
        require(algorithm in _WORKSPACES, None)
        write(ctypes.c_size_t, size, _WORKSPACES[algorithm])

    def _tensor(self, address, described):
        (d,) = self.get(described)
        return tensor(address, d.shape, d.strides, d.dtype, 16)

    def _scalar(self, address, like):
        return read(ctypes.c_double if like.dtype == np.float64 else ctypes.c_float, address)

    def cudnnConvolutionForward(self, handle, alpha, xd, x, wd, w, operation, *rest):
        algorithm, workspace, size, beta, yd, y = rest
        handle, c = self.get(handle, operation)
        (x, x_range), (w, w_range), (y, y_range) = map(self._tensor, (x, w, y), (xd, wd, yd))
        require(x.dtype == w.dtype == y.dtype and self._scalar(alpha, x) == 1, "operands differ")
        require(
            x.shape[1] == w.shape[1] * c.groups and y.shape[:2] == (len(x), len(w)), "bad shapes"
        )
        require(self._scalar(beta, x) == 0, "the double does not blend")
        require(len(x) <= MAX_GRID, "the grid is too large")
        touches, scratch = [x_range, w_range, y_range], np.empty(0, np.uint8)
        if _WORKSPACES[algorithm]:
            scratch, covered = self.workspace(workspace, size, _WORKSPACES[algorithm])
            touches.append(covered)
        tf32 = c.math != _FMA_MATH

        def convolve():
            scratch[:], y[...] = 0xFF, np.nan  # Shows any overlap with an input.
            windows = _windows(widened(x, tf32), w.shape[2:], c.pads, c.strides, c.dilations)
            pairs = zip(np.split(windows, c.groups, 1), np.split(widened(w, tf32), c.groups))
            result = np.concatenate([_filtered(*pair) for pair in pairs], -1)
            assert result.shape[1:-1] == y.shape[2:]
            result = np.moveaxis(result, -1, 1)
            y[...] = _as_tiles(result) if algorithm == _WINOGRAD else result

        label = "conv (cuDNN, Winograd)" if algorithm == _WINOGRAD else "conv (cuDNN)"
        machine.current.submit(label, convolve, handle.stream, touches)
