"""Blocks: objects that add nodes to the base model, and that take and give the names of values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ortcore_training.models.editing import Nodes, described
from ortcore_training.onnxblock.context import current_model

_ML = "ai.onnx.ml"


class Block(ABC):
    """`build` may call other blocks, or edit `self.base`, the `onnx.ModelProto`, itself."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "") -> None:  # noqa: B027
        """No temporary file is written, so the name has no effect."""

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add the nodes, and return the name of the result or a tuple of names."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.base = current_model()
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(current_model())


class _Operator(Block):
    """One node, of the operator that the class, or the one that it derives from, is named after."""

    def __init__(self, **attributes: Any) -> None:
        self._attributes = attributes

    def build(self, *names: Any) -> str:
        *_, named = (kind for kind in type(self).__mro__ if _Operator in kind.__bases__)
        return Nodes(self.base)(named.__name__, *names, **self._attributes)


class Add(_Operator):
    pass


class Sub(_Operator):
    pass


class Mul(_Operator):
    pass


class Div(_Operator):
    pass


class Sigmoid(_Operator):
    pass


class Log(_Operator):
    pass


class Neg(_Operator):
    pass


class Abs(_Operator):
    pass


class SequenceConstruct(_Operator):
    pass


class ReduceMean(_Operator):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class ReduceSum(_Operator):
    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class Cast(_Operator):
    def __init__(self, to: int) -> None:
        super().__init__(to=to)


class Pow(_Operator):
    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent

    def build(self, *names: str) -> str:
        return super().build(*names, np.array([self._exponent], np.float32))


class Clip(_Operator):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        super().__init__()
        self._bounds = ["" if x is None else np.float32(x) for x in (clip_min, clip_max)]

    def build(self, *names: str) -> str:
        return super().build(*names, *self._bounds)


class LabelEncoder(_Operator):
    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        **keys_and_values: Sequence[Any] | None,
    ) -> None:
        super().__init__(
            domain=_ML,
            default_float=float(default_float),
            default_int64=default_int64,
            default_string=default_string,
            **keys_and_values,
        )

    def build(self, *names: str) -> str:
        if all(opset.domain != _ML for opset in self.base.opset_import):
            self.base.opset_import.add(domain=_ML, version=2)
        return super().build(*names)


class ReduceAllL2(Block):
    """The norm of all its inputs' elements together."""

    def build(self, *names: str) -> str:
        add = Nodes(self.base)
        return add("Sqrt", add("Sum", *(add("ReduceSumSquare", x, keepdims=0) for x in names)))


class Constant(Block):
    """A float32 of shape [1]."""

    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return Nodes(self.base).initializer(np.array([self._value], np.float32))


class PassThrough(Block):
    def build(self, *names: str) -> tuple[str, ...]:
        return names


class InputLike(Block):
    """A new input of the model, with the type and shape of the value `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        (value,) = described(self.base, [self._like])
        value.name = input_name or Nodes(self.base).name("input")
        self.base.graph.input.append(value)
        return value.name


class Linear(Block):
    """A Gemm with new initializers, which `np.random.randn` fills."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {"linear.weight": (in_features, out_features)}
        if bias:
            self._shapes["linear.bias"] = (out_features,)
        self._alpha, self._beta = float(alpha), float(beta)

    def build(self, linear_input_name: str) -> str:
        add = Nodes(self.base)
        weights = [
            add.initializer(np.float32(np.random.randn(*shape)), stem)
            for stem, shape in self._shapes.items()
        ]
        return add("Gemm", linear_input_name, *weights, alpha=self._alpha, beta=self._beta)
