"""Doubles of cuBLASLt and cuDNN. They are called through ctypes, with the product's signatures.

They follow the libraries' documented meaning of each argument, and know nothing of the product.
"""

import ctypes
import itertools
import math
import traceback
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.plugins.cuda.double import machine
from tests.plugins.cuda.double.machine import extent, host_view

_addresses = itertools.count(0x100000, 0x10)


# The libraries put the batch on a grid's second or third axis.
MAX_GRID = 65535


class Rejected(Exception):
    """The library would return a status other than success: by default, NOT_SUPPORTED."""


def require(condition, reason):
    if not condition:
        raise Rejected(reason)


def read(kind, address, count=None):
    return (
        kind.from_address(address).value
        if count is None
        else (kind * count).from_address(address)[:]
    )


def write(kind, address, value):
    kind.from_address(address).value = value


def tensor(address, shape, strides, dtype, alignment=1):
    """An array in device memory, and the range that it covers. Strides count elements."""
    dtype = np.dtype(dtype)
    require(address and not address % max(alignment, dtype.itemsize), "a misaligned pointer")
    steps = [stride * dtype.itemsize for stride in strides]
    return host_view(address, shape, steps, dtype), extent(address, shape, steps, dtype.itemsize)


def widened(array, tf32=False):
    if array.dtype == np.float32 and tf32:
        return ((array.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(
            np.float32
        )
    return array if array.dtype == np.float64 else array.astype(np.float32)


class _Function:
    def __init__(self, name, implementation, statuses):
        self._name, self._implementation, self._statuses = name, implementation, statuses

    def __call__(self, *arguments):
        if self.restype is ctypes.c_char_p:
            return next(k for k, v in self._statuses.items() if v == arguments[0]).encode()
        bugs = []

        def guarded(*received):
            try:
                fails = machine.current.failing.get(self._name)
                if fails and (status := fails(*received)):
                    return self._statuses[status]
                self._implementation(*received)
            except Exception as error:
                # Only a failure that a test asked for may be handled by the product.
                if not isinstance(error, Rejected) or error.args[0]:
                    bugs.append(traceback.format_exc())
                return self._statuses["NOT_SUPPORTED"]
            return 0

        status = ctypes.CFUNCTYPE(self.restype, *self.argtypes)(guarded)(*arguments)
        assert not bugs, f"{self._name}: {bugs[0]}"
        return status


class LibraryDouble:
    def __init__(self):
        self.objects = {}

    def __getitem__(self, name):
        implementation = getattr(self, name, None)
        if "Destroy" in name:
            implementation = self.objects.pop
        elif implementation is None and "Create" in name:
            implementation = self.create
        return _Function(name, implementation, self.STATUSES)

    def create(self, target, **fields):
        address = next(_addresses)
        self.objects[address] = SimpleNamespace(**fields)
        write(ctypes.c_void_p, target, address)

    def get(self, *addresses):
        return [self.objects[address] for address in addresses]

    def workspace(self, address, size, needed):
        require(size >= needed and address and not address % 256, "too small a workspace")
        return tensor(address, (needed,), (1,), np.uint8)


class CublasLt(LibraryDouble):
    TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # noqa: RUF012
    STATUSES = {"ALLOC_FAILED": 3, "EXECUTION_FAILED": 13, "NOT_SUPPORTED": 15}  # noqa: RUF012
    WORKSPACE = 1000

    def cublasLtMatmulDescCreate(self, target, compute, scale):
        require((compute, scale) in ((68, 0), (77, 0), (70, 1)), "compute and scale types differ")
        sizes = {3: 4, 4: 4, 7: 4, 8: 8}
        self.create(target, compute=compute, sizes=sizes, values={3: 0, 4: 0, 7: 1, 8: 0})

    def cublasLtMatrixLayoutCreate(self, target, kind, rows, columns, pitch):
        require(0 < rows <= pitch and columns > 0, "the leading dimension is too small")
        shape = {"rows": rows, "columns": columns, "pitch": pitch, "dtype": self.TYPES[kind]}
        self.create(target, sizes={5: 4, 6: 8}, values={5: 1, 6: 0}, **shape)

    def cublasLtMatmulPreferenceCreate(self, target):
        sizes = {1: 8, **dict.fromkeys((3, 5, 6, 7, 8), 4)}
        self.create(target, sizes=sizes, values={1: 0, 3: 7, **dict.fromkeys((5, 6, 7, 8), 256)})

    def _set(self, address, attribute, value, size):
        (described,) = self.get(address)
        require(described.sizes[attribute] == size, "an attribute of the wrong size")
        described.values[attribute] = read(ctypes.c_int64 if size == 8 else ctypes.c_int32, value)

    cublasLtMatmulDescSetAttribute = cublasLtMatrixLayoutSetAttribute = _set
    cublasLtMatmulPreferenceSetAttribute = _set

    def cublasLtMatmulAlgoGetHeuristic(
        self, handle, operation, a, b, c, d, choice, n, found, count
    ):
        preference = self.get(handle, operation, a, b, c, d, choice)[-1].values
        # The algorithm relies on all the alignment that it was promised.
        words = [preference[5], preference[6], preference[8], min(self.WORKSPACE, preference[1])]
        (ctypes.c_uint64 * 10).from_address(found)[:] = [*words, 0, 0, 0, 0, words[-1], 0]
        write(ctypes.c_int, count, int("no heuristic" not in machine.current.failing))

    def _matrices(self, address, layout, alignment, transposed=False):
        (m,) = self.get(layout)
        count, stride = m.values[5], m.values[6]
        require(
            count == 1 or not stride * np.dtype(m.dtype).itemsize % alignment, "misaligned batch"
        )
        shape, strides = (count, m.rows, m.columns), (stride, 1, m.pitch)
        array, covered = tensor(address, shape, strides, m.dtype, alignment)
        return array.swapaxes(1, 2) if transposed else array, covered

    def cublasLtMatmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, *rest):
        c, c_layout, d, d_layout, algorithm, workspace, workspace_size, stream = rest
        _, operation = self.get(handle, operation)
        a_alignment, b_alignment, d_alignment, needed = read(ctypes.c_uint64, algorithm, 4)
        scalar = ctypes.c_double if operation.compute == 70 else ctypes.c_float
        alpha, epilogue, tf32 = read(scalar, alpha), operation.values[7], operation.compute == 77
        require(read(scalar, beta) == 0 and (c, c_layout) == (d, d_layout), "the double adds no C")
        a, a_range = self._matrices(a, a_layout, a_alignment, operation.values[3])
        b, b_range = self._matrices(b, b_layout, b_alignment, operation.values[4])
        d, d_range = self._matrices(d, d_layout, d_alignment)
        require(a.dtype == b.dtype == d.dtype and len(a) == len(b) == len(d), "operands differ")
        require(a.shape[2] == b.shape[1] and d.shape[1:] == (a.shape[1], b.shape[2]), "bad shapes")
        require(len(d) <= MAX_GRID and d.shape[2] <= 16 * MAX_GRID, "the grid is too large")
        scratch, scratch_range = self.workspace(workspace, workspace_size, needed)
        touches = [a_range, b_range, d_range, scratch_range]
        bias = np.zeros((), d.dtype)
        if epilogue & 4:
            bias, covered = tensor(operation.values[8], (d.shape[1], 1), (1, 0), d.dtype, 16)
            touches.append(covered)

        def multiply():
            scratch[:], d[...] = 0xFF, np.nan  # Shows any overlap with an input.
            y = (alpha * (widened(a, tf32) @ widened(b, tf32)) if alpha else 0) + widened(bias)
            if epilogue & 2:
                y = np.fmax(y, 0)  # NaN becomes 0.
            if epilogue & 32:
                # The hardware's tanh has the precision of a float16.
                tanh = np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)).astype(np.float16)
                y = y / 2 * (1 + tanh.astype(y.dtype))
            d[...] = y

        label = "+".join(
            ["matmul (cuBLASLt)", *(n for bit, n in _EPILOGUE.items() if epilogue & bit)]
        )
        machine.current.submit(label, multiply, stream or 0, touches)


_EPILOGUE = {4: "bias", 2: "relu", 32: "gelu"}
