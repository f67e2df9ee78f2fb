"""Constant matrices of codes with a scale for each block, and products with them."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels import block_codes, block_floats, integer_tiles, matmul, packing
from ortcore_native.kernels.block_weights import in_panels, panel_columns
from ortcore_native.language import F32, I8, I16, U8, U32, DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.tensors import Shape, Tensor, View
from ortcore_native.operators.matmul import multiplier, stored_as

MISMATCH = "its operands' inner sizes differ"


def _unpacked(packed: Array, bits: int) -> Array:
    """A byte for each code of a matrix. The first code is in a byte's lowest bits."""
    fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(len(packed), -1)


def _is_signed(codes: Array) -> bool:
    return bool(ml_dtypes.iinfo(codes.dtype).min)


class BlockMatrix(NamedTuple):
    """Each array has a row for each column of the matrix. No size is zero."""

    # Packed bytes, or with `is_loose`, one signed or unsigned code in each element.
    codes: Array
    scales: Array
    # Floats, or in the form of the codes.
    zeros: Array | None
    inner: int
    bits: int
    # A power of two, which holds whole words of codes.
    block: int
    is_loose: bool = False

    @classmethod
    def loose(cls, codes: Array, scales: Array, zeros: Array | None, block: int) -> "BlockMatrix":
        """From integers of 4 or 8 bits. Scales and zero points may be shared by all columns."""
        shape = len(codes), scales.shape[1]
        zeros = np.zeros((1, 1), codes.dtype) if zeros is None else zeros
        is_symmetric = _is_signed(codes) and not zeros.view(U8).any()
        zero_points = None if is_symmetric else np.broadcast_to(zeros, shape)
        inner, bits = codes.shape[1], ml_dtypes.iinfo(codes.dtype).bits
        return cls(codes, np.broadcast_to(scales, shape), zero_points, inner, bits, block, True)

    @property
    def columns(self) -> int:
        return len(self.codes)

    @property
    def shift(self) -> int:
        return self.block.bit_length() - 1

    def operand(self, p: Program) -> list[Any]:
        """What a kernel makes its `Weights` from."""
        words = -(-self.codes.shape[1] * (self.bits if self.is_loose else 8) // 32)
        narrow = packing.narrowest(self.scales)
        zeros = None
        if self.zeros is not None:
            dtype, convert = (I8, self._centred) if self.zeros.itemsize == 1 else (F32, np.asarray)
            zeros = self._panels(p, self.zeros, dtype, convert)
        return [
            self._panels(p, self.codes, U32, self._words),
            self._panels(p, self.scales, narrow, np.asarray),
            zeros,
            words,
            self.scales.shape[1],
        ]

    def _panels(
        self, p: Program, array: Array, dtype: DType, convert: Callable[[Array], Array]
    ) -> View:
        # By its memory, so that an embedding shares them with an output layer of another shape.
        place = array.ctypes.data, array.shape, array.strides, array.dtype
        form: Hashable = convert.__name__, dtype, place, self.bits, self.is_loose, self.scales.shape
        width = panel_columns(p.target)
        return p.weights([], form, dtype, lambda: in_panels(array, width, dtype, convert))

    def _unsigned(self, codes: Array) -> Array:
        """Of loose codes."""
        middle = 2 ** (self.bits - 1) if _is_signed(codes) else 0
        return (codes.view(U8) & (2**self.bits - 1)) ^ middle

    def _words(self, codes: Array) -> Array:
        if self.is_loose:
            codes = np.pad(
                self._unsigned(codes), ((0, 0), (0, -codes.shape[1] % (32 // self.bits)))
            )
            codes = codes if self.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        return np.ascontiguousarray(codes).view(U32)

    def _centred(self, zeros: Array) -> Array:
        codes = self._unsigned(zeros) if self.is_loose else _unpacked(zeros, self.bits)
        return codes[:, : self.scales.shape[1]].astype(I16) - 2 ** (self.bits - 1)


@functools.lru_cache(maxsize=16)  # Layers repeat, and arithmetic on sizes is slow.
def tile_tasks(rows: Dim, columns: Dim) -> tuple[Shape, Dim]:
    """The shape that an `integer_tiles.Task` takes, and the number of tasks."""
    widest = integer_tiles.TASK_COLUMNS
    # Narrower tasks share out evenly where there is only one block of rows.
    width = sizes.select(sizes.less(integer_tiles.TASK_ROWS, rows), widest, widest // 2)
    tasks = sizes.ceil_div(rows, integer_tiles.TASK_ROWS) * sizes.ceil_div(columns, width)
    return (rows, columns, width), tasks


def by_floats(p: Program, a: Tensor, b: BlockMatrix) -> Tensor:
    """`a` times the dequantized matrix, as float32."""
    p.same(a.shape[-1], b.inner, MISMATCH)
    left, operand = p.rows(stored_as(p, a, F32)), b.operand(p)
    rows = left.shape[0]

    def launch(epilogue: Call) -> None:
        p.launch(
            block_floats.by_floats,
            left,
            left.strides[0],
            operand,
            b.shift,
            [rows, b.inner, b.columns],
            multiplier(left, F32),
            epilogue,
            tasks=sizes.ceil_div(rows, matmul.TASK_ROWS) * -(-b.columns // matmul.TASK_COLUMNS),
            work=(sizes.sealed(rows) + 4) * b.inner * b.columns // 4,
            scratch=block_floats.SCRATCH_BYTES,
            bits=b.bits,
        )

    return p.tiled((*a.shape[:-1], b.columns), F32, launch)


def _quantized_rows(p: Program, a: Tensor, b: BlockMatrix) -> View:
    left = p.rows(a)
    rows, blocks = left.shape[0], b.scales.shape[1]
    records = p.new((rows, blocks * (b.block + block_codes.TRAILER_BYTES)), I8)
    p.launch(
        block_codes.quantize_rows,
        left,
        left.strides[0],
        b.inner,
        records,
        tasks=rows,
        work=rows * b.inner * 8,
        bits=b.bits,
        block=b.block,
    )
    return records


def by_codes(p: Program, a: Tensor, b: BlockMatrix) -> Tensor:
    """`a`, quantized to int8 in the matrix's blocks, times the matrix, as float32."""
    p.same(a.shape[-1], b.inner, MISMATCH)
    key = "int8 blocks", a, b.inner, b.bits, b.block
    records, operand = p.once(key, lambda: _quantized_rows(p, a, b)), b.operand(p)
    rows = records.shape[0]
    shape, tasks = tile_tasks(rows, b.columns)

    def launch(epilogue: Call) -> None:
        p.launch(
            block_codes.by_codes,
            records,
            operand,
            shape,
            epilogue,
            tasks=tasks,
            work=(sizes.sealed(rows) + 4) * b.inner * b.columns // 8,
            scratch=integer_tiles.SCRATCH_BYTES,
            bits=b.bits,
            block=b.block,
        )

    p.fused[
        "matrix multiplications on activations quantized to int8, as accuracy_level allows"
    ] += 1
    return p.tiled((*a.shape[:-1], b.columns), F32, launch)
