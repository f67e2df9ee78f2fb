"""The double of cuDNN's fixed-function interface."""

import ctypes
import math

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.cuda_provider.double import machine
from tests.cuda_provider.double.libraries import (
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


def _ints(address, count):
    return read(ctypes.c_int, address, count)


def _windows(x, kernel, pads, strides, dilations, fill=0):
    """[N, C, *output, *kernel]"""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads, pads)], constant_values=fill)
    spans = [(k - 1) * dilation + 1 for k, dilation in zip(kernel, dilations)]
    windows = sliding_window_view(padded, spans, range(2, x.ndim))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


class Cudnn(LibraryDouble):
    def _update(self, address, **fields):
        vars(self.objects[address]).update(fields)

    def cudnnCreate(self, target):
        self.create(target, stream=0)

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

    def cudnnSetActivationDescriptor(self, address, mode, nan, coefficient):
        self._update(address, mode=mode)

    def cudnnSetPoolingNdDescriptor(self, address, mode, nan, rank, kernel, pads, strides):
        lists = {"kernel": kernel, "pads": pads, "strides": strides}
        self._update(address, mode=mode, **{k: _ints(v, rank) for k, v in lists.items()})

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
        self._report([1, 6, 0, 3], *rest[:3])

    def cudnnGetConvolutionForwardWorkspaceSize(self, handle, x, w, operation, y, algorithm, size):
        require(algorithm in _WORKSPACES, None)
        write(ctypes.c_size_t, size, _WORKSPACES[algorithm])

    def _tensor(self, address, described):
        (d,) = self.get(described)
        return tensor(address, d.shape, d.strides, d.dtype, 16)

    def _scalar(self, address, like):
        return read(ctypes.c_double if like.dtype == np.float64 else ctypes.c_float, address)

    def _convolve(
        self, label, finish, extra, yd, y, handle, alpha, xd, x, wd, w, operation, *choice
    ):
        algorithm, workspace, size = choice
        handle, c = self.get(handle, operation)
        (x, x_range), (w, w_range), (y, y_range) = map(self._tensor, (x, w, y), (xd, wd, yd))
        require(x.dtype == w.dtype == y.dtype and self._scalar(alpha, x) == 1, "operands differ")
        require(
            x.shape[1] == w.shape[1] * c.groups and y.shape[:2] == (len(x), len(w)), "bad shapes"
        )
        touches, scratch = [x_range, w_range, y_range, *extra], np.empty(0, np.uint8)
        if _WORKSPACES[algorithm]:
            scratch, covered = self.workspace(workspace, size, _WORKSPACES[algorithm])
            touches.append(covered)
        tf32, rank = c.math != _FMA_MATH, x.ndim - 2

        def convolve():
            scratch[:], y[...] = 0xFF, np.nan  # Shows any overlap with an input.
            windows = _windows(widened(x, tf32), w.shape[2:], c.pads, c.strides, c.dilations)
            axes = [1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank)
            pairs = zip(np.split(windows, c.groups, 1), np.split(widened(w, tf32), c.groups))
            result = np.concatenate([np.tensordot(*pair, axes) for pair in pairs], -1)
            assert result.shape[1:-1] == y.shape[2:]
            y[...] = finish(np.moveaxis(result, -1, 1))

        machine.current.submit(label, convolve, handle.stream, touches)

    def cudnnConvolutionForward(self, *arguments):
        *common, beta, yd, y = arguments
        require(self._scalar(beta, self._tensor(y, yd)[0]) == 0, "the double does not blend")
        self._convolve("conv (cuDNN)", lambda result: result, [], yd, y, *common)

    def cudnnConvolutionBiasActivationForward(self, *arguments):
        *common, alpha2, zd, z, bias_described, bias, activation, yd, y = arguments
        (z, z_range), (bias, bias_range) = self._tensor(z, zd), self._tensor(bias, bias_described)
        require(self.objects[activation].mode == 1 and bias.size == z.shape[1], "a bad epilogue")
        weight = self._scalar(alpha2, z)

        def finish(result):
            return np.maximum(result + (weight * widened(z) if weight else 0) + widened(bias), 0)

        self._convolve("conv (cuDNN)+bias+relu", finish, [z_range, bias_range], yd, y, *common)

    def cudnnPoolingForward(self, handle, operation, alpha, xd, x, beta, yd, y):
        handle, p = self.get(handle, operation)
        (x, x_range), (y, y_range) = self._tensor(x, xd), self._tensor(y, yd)
        require(
            (self._scalar(alpha, x), self._scalar(beta, x)) == (1, 0), "the double does not blend"
        )
        geometry, axes = (
            (p.kernel, p.pads, p.strides, [1] * len(p.kernel)),
            tuple(range(-len(p.kernel), 0)),
        )

        def pool():
            if p.mode == 0:
                result = _windows(widened(x), *geometry, -np.inf).max(axes)
            else:
                counts = _windows(np.ones(x.shape), *geometry, p.mode == 1).sum(axes)
                result = _windows(widened(x), *geometry).sum(axes) / counts
            assert result.shape == y.shape
            y[...] = result

        machine.current.submit("pool (cuDNN)", pool, handle.stream, [x_range, y_range])
