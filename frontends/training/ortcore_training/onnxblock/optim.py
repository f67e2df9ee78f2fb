"""Optimizers, as blocks that build a model of elementwise operators for each parameter."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ortcore.frontend import Misuse
from ortcore_training.models.editing import Nodes, port_of
from ortcore_training.models.layout import LEARNING_RATE, STEP, Layout, gradient_name
from ortcore_training.onnxblock.blocks import Block
from ortcore_training.onnxblock.whole_models import Parameters

_OPSET = 21
_NORM_EPSILON = 1e-6


def _check_range(name: str, value: float, limit: float = math.inf) -> None:
    if not 0 <= value < limit:
        raise Misuse(f"{name} must be at least 0 and below {limit}, not {value!r}.")


class ClipGradNorm(Block):
    """Scales a step's gradients down, so that the norm of all together is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        _check_range("max_norm", max_norm)
        self._max_norm = max_norm

    def build(self, *gradients: str) -> str:
        """The float32 factor."""
        add = Nodes(self.base)
        squares = (add("ReduceSumSquare", gradient, keepdims=0) for gradient in gradients)
        total = add("Sum", *(add("Cast", square, to=TensorProto.FLOAT) for square in squares))
        norm = add("Add", add("Sqrt", total), np.float32(_NORM_EPSILON))
        return add("Min", add("Div", np.float32(self._max_norm), norm), np.float32(1))


class _Step(NamedTuple):
    """One parameter's part of the optimizer model."""

    add: Nodes
    weight: str
    moments: Sequence[str]
    decay: float
    # Gives the gradient anew for each reader, so that a clipped one is never stored.
    gradient: Callable[[], str]
    # Gives a Python number, or a value of the model, in the parameter's type.
    typed: Callable[[float | str], Any]


class _Optimizer(Block):
    _moment_count = 0

    def __init__(
        self, clip_grad: ClipGradNorm | None, weight_decay: float, no_decay: Collection[str]
    ) -> None:
        _check_range("weight_decay", weight_decay)
        self._clip_grad, self._weight_decay, self._no_decay = clip_grad, weight_decay, no_decay

    def build(self, parameters: Parameters) -> list[str]:
        graph, (trainable, _) = self.base.graph, parameters
        listed = [tensor.name for tensor in trainable]
        layout = Layout(role="optimizer", parameters=listed, trainable=listed)
        if unknown := set(self._no_decay).difference(layout.trainable):
            raise Misuse(f"no_decay names {min(unknown)!r}, which is not a trainable parameter.")
        self.base.ClearField("opset_import")
        self.base.opset_import.add(version=_OPSET)
        declare = onnx.helper.make_tensor_value_info
        graph.input.append(declare(LEARNING_RATE, TensorProto.FLOAT, []))
        graph.input.append(declare(STEP, TensorProto.INT64, []))
        for tensor in trainable:
            names = tensor.name, gradient_name(tensor.name), *self._moments(tensor)
            graph.input.extend(port_of(tensor, name) for name in names)
            layout.moments.update(dict.fromkeys(self._moments(tensor), tensor.name))
        gradients = map(gradient_name, layout.trainable)
        factor = self._clip_grad(*gradients) if self._clip_grad else None
        add = Nodes(self.base)
        self._prepare(add)
        cast = functools.cache(lambda name, to: add("Cast", name, to=to))
        for tensor in trainable:
            results = self._update(self._step_of(add, tensor, factor, cast))
            graph.output.extend(port_of(tensor, name) for name in results)
            layout.updates.update(zip([tensor.name, *self._moments(tensor)], results))
        layout.attach(self.base)
        return list(layout.updates.values())

    def to_model_proto(self) -> onnx.ModelProto:
        if not hasattr(self, "base"):
            raise Misuse("The optimizer has no model yet: call it within onnxblock.empty_base.")
        return self.base

    def _moments(self, tensor: TensorProto) -> list[str]:
        return [f"{tensor.name}.momentum{number}" for number in range(self._moment_count)]

    def _step_of(
        self, add: Nodes, tensor: TensorProto, factor: str | None, cast: Callable[[str, int], str]
    ) -> _Step:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)

        def typed(x: float | str) -> Any:
            return cast(x, tensor.data_type) if isinstance(x, str) else dtype.type(x)

        def gradient() -> str:
            name = gradient_name(tensor.name)
            return add("Mul", name, typed(factor)) if factor else name

        decay = 0 if tensor.name in self._no_decay else self._weight_decay
        return _Step(add, tensor.name, self._moments(tensor), decay, gradient, typed)

    def _prepare(self, add: Nodes) -> None:
        """Add what all parameters share."""

    @abstractmethod
    def _update(self, step: _Step) -> list[str]:
        """The next weight, and then the next moments."""


class SGD(_Optimizer):
    """`momentum` and `weight_decay` are as PyTorch's. `no_decay` names parameters to spare."""

    def __init__(
        self,
        clip_grad: ClipGradNorm | None = None,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        no_decay: Collection[str] = (),
    ) -> None:
        super().__init__(clip_grad, weight_decay, no_decay)
        _check_range("momentum", momentum)
        self._momentum, self._moment_count = momentum, int(momentum > 0)

    def _update(self, step: _Step) -> list[str]:
        add, weight, moments, decay, gradient, typed = step
        change = gradient()
        if decay:
            change = add("Add", change, add("Mul", weight, typed(decay)))
        if moments:
            change = add("Add", add("Mul", moments[0], typed(self._momentum)), change)
        return [
            add("Sub", weight, add("Mul", change, typed(LEARNING_RATE))),
            *[change] * len(moments),
        ]


class AdamW(_Optimizer):
    """The defaults are ONNX Runtime's, not PyTorch's.

    Args:
        adam_mode: 1 adds `eps` before the bias is corrected, and decays the updated weight. 0 does
            both the other way round, as PyTorch does.
        no_decay: the names of parameters that `weight_decay` spares.
    """

    _moment_count = 2

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: ClipGradNorm | None = None,
        *,
        adam_mode: int = 1,
        no_decay: Collection[str] = (),
    ) -> None:
        super().__init__(clip_grad, weight_decay, no_decay)
        _check_range("eps", eps)
        for beta in betas:
            _check_range("Each of betas", beta, 1)
        if adam_mode not in (0, 1):
            raise Misuse(f"adam_mode must be 0 or 1, not {adam_mode!r}.")
        # ONNX Runtime keeps them as float32, which shows in 1 - beta.
        self._betas = [float(np.float32(beta)) if adam_mode else beta for beta in betas]
        self._corrects_bias, self._eps, self._mode = bias_correction, eps, adam_mode

    def _prepare(self, add: Nodes) -> None:
        """The bias correction goes into the step's size and the epsilon, in float64."""
        rate = add("Cast", LEARNING_RATE, to=TensorProto.DOUBLE)
        self._step_size = rate
        self._epsilon: float | str = self._eps
        if self._corrects_bias:
            step = add("Cast", STEP, to=TensorProto.DOUBLE)
            powers = (add("Pow", np.float64(beta), step) for beta in self._betas)
            first, second = (add("Sub", np.float64(1), power) for power in powers)
            root = add("Sqrt", second)
            self._step_size = add("Div", add("Mul", rate, root), first)
            if self._mode == 0:
                self._epsilon = add("Mul", root, np.float64(self._eps))
        self._decay = add("Mul", rate, np.float64(self._weight_decay))

    def _update(self, step: _Step) -> list[str]:
        add, weight, (mean, square), decay, gradient, typed = step
        first, second = self._betas

        def decayed(x: str) -> str:
            return add("Sub", x, add("Mul", x, typed(self._decay))) if decay else x

        added = add("Mul", gradient(), typed(1 - first))
        mean = add("Add", add("Mul", mean, typed(first)), added)
        added = add("Mul", add("Mul", gradient(), typed(1 - second)), gradient())
        square = add("Add", add("Mul", square, typed(second)), added)
        deviation = add("Add", add("Sqrt", square), typed(self._epsilon))
        change = add("Div", add("Mul", mean, typed(self._step_size)), deviation)
        if self._mode == 0:
            return [add("Sub", decayed(weight), change), mean, square]
        return [decayed(add("Sub", weight, change)), mean, square]
