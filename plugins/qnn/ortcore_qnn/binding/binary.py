"""Reading what a context binary holds, without loading it."""

from collections.abc import Mapping
from ctypes import POINTER, byref, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from ortcore_qnn.binding import structs
from ortcore_qnn.binding.library import QnnError, c_function, load_interface
from ortcore_qnn.binding.locate import file_name
from ortcore_qnn.binding.marshal import read_tensor
from ortcore_qnn.binding.spec import Tensor


@dataclass(frozen=True)
class Signature:
    """A graph's inputs and outputs by name, and the ids that the library knows them by."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ids: Mapping[str, int]


@dataclass(frozen=True)
class Contents:
    build: str
    soc_model: int
    graphs: Mapping[str, Signature]


def read_contents(backend_path: Path, binary: bytes) -> Contents:
    path = backend_path.with_name(file_name("QnnSystem"))
    interface = load_interface(path, "QnnSystemInterface_getProviders", structs.SystemInterface)
    if interface.version[0] != 1:
        raise QnnError(f"{path} has system API {interface.version[0]}, whose layouts are not known")
    create = c_function(interface.functions[0], c_void_p)
    describe = c_function(interface.functions[1], c_void_p, c_void_p, c_uint64, c_void_p, c_void_p)
    free = c_function(interface.functions[3], c_void_p)
    handle, info = c_void_p(), POINTER(structs.BinaryInfo)()
    if create(byref(handle)):
        raise QnnError(f"{path} did not start")
    try:
        if describe(handle, binary, len(binary), byref(info), byref(c_uint64())) or not info:
            raise QnnError("the data is not a QNN context binary, or is cut short")
        return _contents(info.contents)
    finally:
        free(handle)


def _contents(info: structs.BinaryInfo) -> Contents:
    if (version := info.version & 0xFFFFFFFF) != 3:
        raise QnnError(f"the context binary has layout version {version}; only 3 is known")
    graphs = {_text(graph.name): _signature(graph) for graph in info.graphs[: info.graph_count]}
    return Contents(_text(info.build), info.soc_model, graphs)


def _signature(graph: structs.GraphInfo) -> Signature:
    inputs, outputs = graph.inputs[: graph.input_count], graph.outputs[: graph.output_count]
    return Signature(
        {_text(tensor.name): read_tensor(tensor) for tensor in inputs},
        {_text(tensor.name): read_tensor(tensor) for tensor in outputs},
        {_text(tensor.name): tensor.id for tensor in inputs + outputs},
    )


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
