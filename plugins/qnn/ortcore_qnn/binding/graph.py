"""QNN contexts and their finalized graphs: building, loading, running and saving."""

import ctypes
import struct
import weakref
from collections.abc import Mapping
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ortcore_qnn.binding import marshal, structs
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.binary import Signature
from ortcore_qnn.binding.library import Library
from ortcore_qnn.binding.spec import GraphSpec, Tensor
from ortcore_qnn.binding.structs import Role

_OPTIMIZATION, _FINALIZE_LEVEL, _VTCM_MEGABYTES = 1, 3, 3


class Context:
    """Holds graphs. It is freed with the last of them."""

    def __init__(self, backend: Backend, binary: bytes | None = None) -> None:
        """Empty, or loaded from a binary. The library does not notice if that is corrupt."""
        self.backend = backend
        self.handle = c_void_p()
        common = (backend.handle, backend.device, None)
        with backend.exclusive() as library:
            if binary is None:
                library.call("contextCreate", *common, byref(self.handle))
            else:
                loaded = (binary, len(binary), byref(self.handle), None)
                library.call("contextCreateFromBinary", *common, *loaded)
        # A daemon thread may still be running a graph when the interpreter exits.
        weakref.finalize(self, _free_context, backend, self.handle).atexit = False

    def binary(self) -> bytes:
        with self.backend.exclusive() as library:
            size = c_uint64()
            library.call("contextGetBinarySize", self.handle, byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            library.call("contextGetBinary", self.handle, buffer, len(buffer), byref(size))
        return bytes(memoryview(buffer)[: size.value])


@dataclass(frozen=True)
class Graph:
    context: Context
    name: str
    handle: c_void_p
    signature: Signature

    @classmethod
    def build(
        cls, backend: Backend, name: str, spec: GraphSpec, vtcm_mb: int = 0, optimization: int = 0
    ) -> Self:
        """Compile a graph whose operators have passed `Backend.validate`."""
        context, config = Context(backend), _graph_config(vtcm_mb, optimization)
        with backend.exclusive() as library:
            handle = library.create("graphCreate", context.handle, name.encode(), config)
            signature = _add_spec(library, handle, spec)
            library.call("graphFinalize", handle, None, None)
        return cls(context, name, handle, signature)

    @classmethod
    def retrieve(cls, context: Context, name: str, signature: Signature) -> Self:
        with context.backend.exclusive() as library:
            handle = library.create("graphRetrieve", context.handle, name.encode())
        return cls(context, name, handle, signature)

    def execute(
        self, feeds: Mapping[str, NDArray[Any]], profile: c_void_p | None = None
    ) -> dict[str, NDArray[Any]]:
        results = {name: np.empty(t.shape, t.dtype) for name, t in self.signature.outputs.items()}
        inputs = self._bind(self.signature.inputs, feeds, Role.INPUT)
        outputs = self._bind(self.signature.outputs, results, Role.OUTPUT)
        read = (marshal.array_of(structs.Tensor, inputs), len(inputs))
        written = (marshal.array_of(structs.Tensor, outputs), len(outputs))
        with self.context.backend.exclusive() as library:
            library.call("graphExecute", self.handle, *read, *written, profile, None)
        return results

    def _bind(
        self, tensors: Mapping[str, Tensor], arrays: Mapping[str, NDArray[Any]], role: Role
    ) -> list[structs.Tensor]:
        bound = []
        for name, tensor in tensors.items():
            bound.append(marshal.tensor_struct(tensor, name, role))
            bound[-1].id = self.signature.ids[name]
            marshal.attach(bound[-1], tensor, arrays[name])
        return bound


def _free_context(backend: Backend, context: c_void_p) -> None:
    if not backend.inherited:
        with backend.exclusive() as library:
            library.call("contextFree", context, None)


def _graph_config(vtcm_mb: int, optimization: int) -> Any:
    blocks = []
    if vtcm_mb:
        blocks.append(structs.words(_VTCM_MEGABYTES, 0, vtcm_mb))
    if optimization:
        (level_as_float,) = struct.unpack("I", struct.pack("f", optimization))
        blocks.append(structs.words(_OPTIMIZATION, 0, _FINALIZE_LEVEL, level_as_float))
    return structs.custom_configs(blocks)


def _add_spec(library: Library, graph: c_void_p, spec: GraphSpec) -> Signature:
    registered: dict[Tensor, structs.Tensor] = {}

    def register(tensor: Tensor, name: str, role: Role) -> int:
        registered[tensor] = marshal.tensor_struct(tensor, name, role)
        library.call("tensorCreateGraphTensor", graph, byref(registered[tensor]))
        return registered[tensor].id

    def struct_of(tensor: Tensor) -> structs.Tensor:
        if tensor not in registered:
            role = Role.INTERMEDIATE if tensor.data is None else Role.STATIC
            register(tensor, f"${len(registered)}", role)
        return registered[tensor]

    ids = {name: register(tensor, name, Role.INPUT) for name, tensor in spec.inputs.items()}
    ids |= {name: register(tensor, name, Role.OUTPUT) for name, tensor in spec.outputs.items()}
    for op in spec.ops:
        library.call("graphAddNode", graph, marshal.op_struct(op, struct_of))
    return Signature(spec.inputs, spec.outputs, ids)
