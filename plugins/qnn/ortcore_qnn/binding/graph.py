"""A finalized graph in a context of its own: building, loading, running and saving."""

import ctypes
import struct
import weakref
from collections.abc import Mapping
from ctypes import byref, c_uint64, c_void_p
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ortcore_qnn.binding import marshal, structs
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.binary import Signature
from ortcore_qnn.binding.library import Library, QnnError
from ortcore_qnn.binding.network import Network, Tensor
from ortcore_qnn.binding.structs import Role

_OPTIMIZATION, _FINALIZE_LEVEL, _VTCM_MEGABYTES = 1, 3, 3


class Graph:
    signature: Signature
    _handle: c_void_p

    def __init__(self, backend: Backend, context: c_void_p) -> None:
        self._backend = backend
        self._context = context
        self._free = weakref.finalize(self, _free_context, backend, context)
        # A daemon thread may still be running the graph when the interpreter exits.
        self._free.atexit = False

    @classmethod
    def build(
        cls, backend: Backend, name: str, network: Network, vtcm_mb: int = 0, optimization: int = 0
    ) -> Self:
        """Compile a network whose operators have passed `Backend.validate`."""
        with backend.turn() as library:
            self = cls(
                backend, library.create("contextCreate", backend.handle, backend.device, None)
            )
            config = _graph_config(vtcm_mb, optimization)
            self._handle = library.create("graphCreate", self._context, name.encode(), config)
            self.signature = _add_network(library, self._handle, network)
            library.call("graphFinalize", self._handle, None, None)
        return self

    @classmethod
    def load(cls, backend: Backend, name: str, binary: bytes, signature: Signature) -> Self:
        """Load a graph from a binary. The library does not notice if that is corrupt."""
        with backend.turn() as library:
            context = c_void_p()
            arguments = (backend.handle, backend.device, None, binary, len(binary))
            library.call("contextCreateFromBinary", *arguments, byref(context), None)
            self = cls(backend, context)
            self._handle = library.create("graphRetrieve", context, name.encode())
            self.signature = signature
        return self

    def execute(
        self, feeds: Mapping[str, NDArray[Any]], profile: c_void_p | None = None
    ) -> dict[str, NDArray[Any]]:
        results = {name: np.empty(t.shape, t.dtype) for name, t in self.signature.outputs.items()}
        inputs = self._bind(self.signature.inputs, feeds, Role.INPUT)
        outputs = self._bind(self.signature.outputs, results, Role.OUTPUT)
        arguments = (marshal.array_of(structs.Tensor, inputs), len(inputs))
        arguments += (marshal.array_of(structs.Tensor, outputs), len(outputs))
        with self._backend.turn() as library:
            self._require_open()
            library.call("graphExecute", self._handle, *arguments, profile, None)
        return results

    def binary(self) -> bytes:
        with self._backend.turn() as library:
            self._require_open()
            size = c_uint64()
            library.call("contextGetBinarySize", self._context, byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            library.call("contextGetBinary", self._context, buffer, len(buffer), byref(size))
        return bytes(memoryview(buffer)[: size.value])

    def close(self) -> None:
        self._free()

    def _require_open(self) -> None:
        if not self._free.alive:
            raise QnnError("the graph is closed")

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
        with backend.turn() as library:
            library.call("contextFree", context, None)


def _graph_config(vtcm_mb: int, optimization: int) -> Any:
    blocks = []
    if vtcm_mb:
        blocks.append(structs.words(_VTCM_MEGABYTES, 0, vtcm_mb))
    if optimization:
        (level_as_float,) = struct.unpack("I", struct.pack("f", optimization))
        blocks.append(structs.words(_OPTIMIZATION, 0, _FINALIZE_LEVEL, level_as_float))
    return structs.custom_configs(blocks)


def _add_network(library: Library, graph: c_void_p, network: Network) -> Signature:
    registered: dict[Tensor, structs.Tensor] = {}

    def register(tensor: Tensor, name: str, role: Role) -> int:
        registered[tensor] = marshal.tensor_struct(tensor, name, role)
        library.call("tensorCreateGraphTensor", graph, byref(registered[tensor]))
        return registered[tensor].id

    def struct_of(tensor: Tensor) -> structs.Tensor:
        if tensor not in registered:
            role = Role.INTERMEDIATE if tensor.data is None else Role.STATIC
            register(tensor, f"t{len(registered)}", role)
        return registered[tensor]

    ids = {name: register(tensor, name, Role.INPUT) for name, tensor in network.inputs.items()}
    ids |= {name: register(tensor, name, Role.OUTPUT) for name, tensor in network.outputs.items()}
    for op in network.ops:
        library.call("graphAddNode", graph, marshal.op_struct(op, struct_of))
    return Signature(network.inputs, network.outputs, ids)
