"""Quantizing a model's matrices: all of them, or those that a tolerance allows."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ortcore.errors import Fail
from ortcore.frontend import Model, is_outdated, walk
from ortcore_cli.quantization.matrices import Matrix, find_matrices
from ortcore_cli.quantization.rewriting import quantized
from ortcore_cli.quantization.rounding import Bytes, Nibbles, to_bytes, to_nibbles
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.mixed_precision import tolerant_nodes
from ortcore_cli.tools.setup import Feed, Setup

# A file is quantized once, so it is worth this many more probes than `tune` makes.
_SPLITS = 12


class Quantizer:
    def __init__(self, setup: Setup, target: str, block_size: int) -> None:
        prepared = setup.prepared()
        # Otherwise the model keeps its own nodes, since folding them may enlarge it.
        self._setup = prepared if any(map(is_outdated, walk(setup.model.graph))) else setup
        folded = prepared.model.graph.initializers
        self.matrices, self.refusals = find_matrices(self._setup.model.graph, folded)
        if not self.matrices:
            why = "".join(f" {node}: {why}." for node, why in list(self.refusals.items())[:3])
            raise Fail(
                "There is nothing to quantize: no MatMul, Gemm or embedding has a constant matrix "
                f"of floats that can be.{why}"
            )
        self._rounded = {matrix: _rounded(matrix, target, block_size) for matrix in self.matrices}

    def model(self, chosen: Sequence[Matrix]) -> Model:
        return quantized(self._setup.model, {matrix: self._rounded[matrix] for matrix in chosen})

    def within(self, feeds: Sequence[Feed], tolerance: float) -> list[Matrix]:
        """As many of the weights as keep the outputs' relative L2 error within the tolerance."""
        exact = self._setup.outputs(*feeds)

        def named(names: Sequence[str]) -> list[Matrix]:
            return [matrix for matrix in self.matrices if matrix.name in names]

        @functools.cache
        def measured(*chosen: Matrix) -> float:
            trial = replace(self._setup, model=self.model(chosen))
            return relative_error(trial.outputs(*feeds), exact)

        def error_with(names: Sequence[str]) -> float:
            return measured(*named(names))

        if (whole := measured(*self.matrices)) <= tolerance:
            return self.matrices
        weights = {matrix.name: matrix.rows for matrix in self.matrices}
        for names in tolerant_nodes(weights, error_with, 0, tolerance, splits=_SPLITS):
            if error_with(names) <= tolerance:
                return named(names)
        raise Fail(
            f"No weights were found that can be quantized within the tolerance of {tolerance}, so "
            f"nothing was written. With all of them quantized, the error is {whole:.2g}."
        )


def _rounded(matrix: Matrix, target: str, block_size: int) -> Bytes | Nibbles:
    """A table that is only looked up gains no speed from 4 bits, so it keeps the accuracy of 8."""
    if target == "int4" and matrix.importance is not None:
        return to_nibbles(matrix.rows, block_size, matrix.importance)
    return to_bytes(matrix.rows, is_multiplied=matrix.is_multiplied)
