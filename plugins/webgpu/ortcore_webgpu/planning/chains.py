"""A chain of elementwise expressions as WGSL, to run alone or on another kernel's results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import (
    Declined,
    Expression,
    SizeArray,
    Tensor,
    View,
    chain_of,
    merged_axes,
    stored_or_self,
    wide,
)
from ortcore_webgpu.planning.dispatches import MAX_BINDINGS, Dispatch, groups_for
from ortcore_webgpu.shaders.formulas import Body, Term
from ortcore_webgpu.shaders.storage import KINDS, DType, narrowed, shares_words

MAX_RANK = 8
# One binding is for the result, and one for the fault flag.
MAX_INPUTS = MAX_BINDINGS - 2
# Where chain.wgsl has each input's offset.
_OFFSETS = "first.z", "first.w", "second.x", "second.y", "second.z", "second.w"
_SCALARS = {
    "bool": "{0}.x != 0",
    "i32": "{0}.x",
    "u32": "u32({0}.x)",
    "i64": "long_of(u32({0}.x), u32({0}.y))",
    "u64": "long_of(u32({0}.x), u32({0}.y))",
    "f32": "bitcast<f32>({0}.x)",
}


class _Form(NamedTuple):
    """A chain without its data. An operand is a position among the inputs, scalars and steps."""

    inputs: tuple[DType, ...]
    scalars: tuple[DType, ...]
    steps: tuple[tuple[str, tuple[int, ...], DType], ...]
    result: DType


@functools.lru_cache(maxsize=4096)
def _code(form: _Form, product: int | None) -> tuple[str, bool]:
    """The function `chain`, and whether it can fault. The input at `product` is not loaded."""
    body, terms = Body(), list[Term]()
    for at, dtype in enumerate(form.inputs):
        loaded = f"load_in{at}(at.{_OFFSETS[at]})"
        terms.append(
            body.let(narrowed("product", dtype) if at == product else loaded, KINDS[dtype])
        )
    for at, dtype in enumerate(form.scalars):
        terms.append(body.let(_SCALARS[KINDS[dtype]].format(f"p.scalars[{at}]"), KINDS[dtype]))
    for formula, operands, dtype in form.steps:
        terms.append(body.compute(formula, [terms[at] for at in operands], dtype))
    result = body.compute("{0}", terms[-1:], wide(form.result))
    return body.function("chain(item: i32, at: Offsets, product: Sum)", result), body.can_fault


def kernel_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Each merged axis's size and strides, innermost first."""
    sizes, steps = merged_axes(shape, *strides)
    if len(sizes) > MAX_RANK:
        raise Declined(f"the kernels take at most {MAX_RANK} axes that do not merge")
    return list(zip(sizes, *steps))


def padded_axes(axes: Sequence[tuple[int, ...]], count: int = MAX_RANK) -> list[tuple[int, ...]]:
    """As a parameter whose length does not depend on the rank."""
    return [*axes, *[()] * (count - len(axes))]


def _words(scalar: Any) -> tuple[int, ...]:
    """A value's lower and upper word, as signed integers."""
    if isinstance(scalar, SizeArray):
        number = scalar.item()
        return (number + 2**31) % 2**32 - 2**31, number // 2**32
    wider = scalar.astype(np.float32 if KINDS[scalar.dtype] == "f32" else np.int64)
    return tuple(wider.reshape(1).view(np.int32).tolist())


def _memory_order(view: View) -> list[int]:
    return sorted(range(view.ndim), key=lambda axis: -view.strides[axis])


@dataclass(frozen=True)
class Elementwise:
    """A chain, with its target and then its inputs, all of the target's shape."""

    form: _Form
    scalars: list[tuple[int, ...]]
    views: Sequence[View]

    @classmethod
    def of(cls, target: View, root: Tensor) -> "Elementwise":
        root = stored_or_self(root)
        if not isinstance(root, View | Expression):
            form = _Form((), (root.dtype,), (), target.dtype)
            return cls(form, [_words(root)], [target])
        chain = chain_of(root)
        operands = [[*map(stored_or_self, step.operands)] for step in chain.steps]
        scalars = [x for given in operands for x in given if not isinstance(x, View | Expression)]
        places = {view: at for at, view in enumerate(chain.inputs)}
        first_step, next_scalar = len(places) + len(scalars), iter(range(len(places), 2**16))
        places |= {step: first_step + at for at, step in enumerate(chain.steps)}

        def place(x: Tensor) -> int:
            return places[x] if isinstance(x, View | Expression) else next(next_scalar)

        form = _Form(
            tuple([view.dtype for view in chain.inputs]),
            tuple([x.dtype for x in scalars]),
            tuple([(s.formula, (*map(place, o),), s.dtype) for s, o in zip(chain.steps, operands)]),
            target.dtype,
        )
        views = [view.broadcast_to(target.shape) for view in (target, *chain.inputs)]
        return cls(form, [*map(_words, scalars)], views)

    @property
    def reads_position(self) -> bool:
        return any("position" in formula for formula, _, _ in self.form.steps)

    def alone(self, *, has_float16: bool) -> Dispatch:
        target = self.views[0]
        # Walking in the target's own order makes its stores coalesce.
        order = _memory_order(target)
        dispatch = replace(self._walking(order, None), elementwise=self)
        parameters = {**dispatch.parameters, "items": target.size}
        if not shares_words(target.dtype, has_float16=has_float16):
            files = "chain", "elementwise"
            return replace(
                dispatch, files=files, groups=groups_for(target.size), parameters=parameters
            )
        per_word = 4 // target.dtype.itemsize
        parameters["is_packed"] = target.transpose(order).is_packed and target.alignment >= 4
        return replace(
            dispatch,
            files=("chain", "elementwise_words"),
            groups=groups_for(groups_for(target.size, per_word)),
            parameters=parameters,
            constants={"PER_WORD": per_word},
        )

    def after(self, kernel: Dispatch, position: int) -> Dispatch | None:
        """One dispatch for a kernel and this, whose input at `position` is the kernel's result.

        Gives None unless this reads each of those elements once, and the bindings suffice.
        """
        source, result = self.views[1 + position], kernel.writes["out"]
        order = _memory_order(source)
        assert result is not None
        is_whole = (
            result.is_packed and source.offset == result.offset and source.size == result.size
        )
        if not is_whole or not source.transpose(order).is_packed:
            return None
        own = self._walking(order, position)
        fused = replace(
            kernel,
            files=(*own.files, *kernel.files),
            other_files=kernel.other_files and (*own.files, *kernel.other_files),
            reads={**kernel.reads, **own.reads},
            writes=own.writes,
            parameters={**kernel.parameters, **own.parameters},
            definitions=(*kernel.definitions, *own.definitions),
            can_fault=kernel.can_fault or own.can_fault,
            emits=False,
        )
        return fused if len(fused.views) + fused.can_fault <= MAX_BINDINGS else None

    def _walking(self, order: Sequence[int], product: int | None) -> Dispatch:
        """What chain.wgsl needs, for items that are counted in that order of the axes."""
        views = [view.transpose(order) for view in self.views]
        axes = kernel_axes(views[0].shape, *(view.strides for view in views))
        walk = padded_axes([half for axis in axes for half in (axis[:4], axis[4:])], 2 * MAX_RANK)
        code, can_fault = _code(self.form, product)
        return Dispatch(
            ("chain",),
            0,
            {f"in{at}": view for at, view in enumerate(views[1:]) if at != product},
            {"out": views[0]},
            {"rank": len(axes), "walk": walk, "scalars": self.scalars or [()]},
            (code,),
            can_fault=can_fault,
        )
