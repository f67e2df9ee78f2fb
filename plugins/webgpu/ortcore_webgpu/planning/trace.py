"""The kit's trace, with WebGPU's constants and dispatches. `primitives.py` adds the kernels."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ortcore.plugin import (
    Array,
    ComposingTrace,
    Declined,
    Expression,
    Tensor,
    View,
    along,
    chain_of,
)
from ortcore_webgpu.device.workspace import MAX_INDEX, Constant, Workspace
from ortcore_webgpu.planning.chains import MAX_INPUTS, Elementwise
from ortcore_webgpu.planning.dispatches import Dispatch, window_of


class Trace(ComposingTrace):
    def __init__(self, workspace: Workspace, weights: Collection[int]) -> None:
        super().__init__(weights)
        self.workspace = workspace

    def weight(self, *arrays: Any, arrange: Callable[..., Array] | None = None) -> View:
        constant = self.workspace.weight(*arrays, arrange=arrange)
        return View.packed(constant.shape, constant.dtype, constant)

    def upload(self, array: Array) -> View:
        return View.packed(array.shape, array.dtype, Constant(array))

    def write_chain(self, target: View, root: Tensor) -> None:
        if isinstance(root, Expression):
            # The kit's chains may have more inputs than a shader has bindings.
            for operand in root.operands:
                if isinstance(operand, Expression) and len(chain_of(root).inputs) > MAX_INPUTS:
                    self.view(operand)
        whole, has_float16 = Elementwise.of(target, root), self.workspace.gpu.features.float16
        for views in self.pieces(whole.views, () if whole.reads_position else range(target.ndim)):
            self.launch(replace(whole, views=views).alone(has_float16=has_float16))

    def fits(self, view: View | None) -> bool:
        """Whether one binding holds it."""
        most = self.workspace.max_binding
        return view is None or view.buffer.size <= most or window_of(view, most).size <= most

    def pieces(self, views: Sequence[Any], axes: Iterable[int]) -> Iterator[Sequence[Any]]:
        """The views, halved together along these axes until each fits a binding, if that helps."""
        large = next((view for view in views if not self.fits(view)), None)
        reaches = {a: abs(large.strides[a]) * (large.shape[a] - 1) for a in axes} if large else {}
        if not large or not any(reaches.values()):
            yield views
            return
        self._check_size(large)
        axis = max(reaches, key=reaches.__getitem__)
        middle = int(large.shape[axis]) // 2
        for half in (slice(middle), slice(middle, None)):
            yield from self.pieces([view and view[along(axis, half)] for view in views], reaches)

    def launch(self, dispatch: Dispatch, optional: Sequence[View] = ()) -> None:
        """Record a dispatch. `optional` are those of its results that may go unwritten."""
        if not dispatch.groups:
            return
        for view in dispatch.views.values():
            if not self.fits(view):
                raise Declined(
                    f"a tensor of shape {list(view.shape)} is larger than a binding of the GPU, "
                    f"{self.workspace.max_binding:,} bytes, and this kernel cannot take it in parts"
                )
            self._check_size(view)
        for value in (dispatch.groups, *dispatch.parameters.values()):
            for number in value if type(value) is tuple else (value,):
                if not isinstance(number, float | list) and not -MAX_INDEX <= number <= MAX_INDEX:
                    raise Declined(f"the kernels take sizes up to {MAX_INDEX:,}, and not {number}")
        self.launches.append(dispatch.launch(optional))

    def _check_size(self, view: View) -> None:
        most = self.workspace.gpu.max_buffer
        if view.buffer.array is None and view.buffer.size > most:
            raise Declined(
                f"a tensor of {view.buffer.size} bytes is larger than a buffer of the GPU, {most:,}"
            )
