"""`TypeHelper` of `onnxruntime.transformers.io_binding_helper`, which optimum imports."""

import importlib
from typing import Any

import numpy as np

from ortcore.api.metadata import NodeArg
from ortcore.api.session import InferenceSession
from ortcore.graph.nodes import numpy_dtype
from ortcore.graph.types import parse_type

__all__ = ["TypeHelper"]


def _type_of(name: str, args: list[NodeArg]) -> str:
    for arg in args:
        if arg.name == name:
            return arg.type
    raise ValueError(f"{name} is not among {[arg.name for arg in args]}.")


def _types(session: InferenceSession) -> dict[str, str]:
    return {arg.name: arg.type for arg in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    """Converts among types as `NodeArg.type` spells them, ONNX's numbers, NumPy and PyTorch."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs())

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs())

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        try:
            if ort_type.startswith("tensor("):
                return int(parse_type(ort_type).dtype)
        except KeyError:
            pass
        raise ValueError(f"{ort_type} is not a tensor type.")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return numpy_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"PyTorch has no type {name}.")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            return np.dtype(str(torch_type).removeprefix("torch.")).type
        except TypeError:
            raise ValueError(f"NumPy has no type for {torch_type}.") from None

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {k: TypeHelper.ort_type_to_onnx_type(v) for k, v in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {k: TypeHelper.ort_type_to_numpy_type(v) for k, v in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {k: TypeHelper.ort_type_to_torch_type(v) for k, v in _types(ort_session).items()}
