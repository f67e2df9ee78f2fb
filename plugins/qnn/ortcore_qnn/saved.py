"""Saving a QNN graph with its interface, and loading one only where it fits."""

import math
import weakref
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import xxhash

from ortcore.plugin import Compiled, numpy_dtype, static_shape
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.binary import Contents, Signature, read_contents
from ortcore_qnn.binding.graph import Context, Graph
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.spec import Tensor
from ortcore_qnn.interface import Interface, input_limit, output_limit

SOURCES = ("qnn", "qnnexecutionprovider")
INTERFACE_VERSION = 1

_INTERFACE, _VERSION = "ortcore_qnn_interface", "ortcore_qnn_version"


def is_ours(compiled: Compiled) -> bool:
    return str(compiled.attributes.get("source", "")).lower() in SOURCES


def save(graph: Graph, interface: Interface) -> Compiled:
    attributes: dict[str, str | int] = {
        "partition_name": graph.name,
        "ep_sdk_version": graph.context.backend.build,
        _VERSION: INTERFACE_VERSION,
        _INTERFACE: interface.to_json(),
    }
    return Compiled(graph.context.binary(), attributes)


class Loader:
    """Graphs from one binary share its context, and so its weights."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._contexts = weakref.WeakValueDictionary[bytes, Context]()

    def load(
        self, compiled: Compiled, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> tuple[Graph, Interface]:
        """Raises `QnnError` if the data does not fit this library or these values."""
        contents = read_contents(self._backend.path, compiled.data)
        self._require_fit(contents, compiled.attributes)
        if (name := str(compiled.attributes.get("partition_name"))) not in contents.graphs:
            raise QnnError(
                "the context was made for another model: it has the graphs "
                f"{list(contents.graphs)}, and not {name!r}"
            )
        signature = contents.graphs[name]
        if _INTERFACE in compiled.attributes:
            interface = Interface.from_json(str(compiled.attributes[_INTERFACE]))
        else:
            interface = _interface_by_name(signature, inputs, outputs)
        _require_sizes(signature, interface, inputs, outputs)
        key = xxhash.xxh3_128_digest(compiled.data) if len(contents.graphs) > 1 else b""
        context = self._contexts.get(key) or Context(self._backend, compiled.data)
        if key:
            self._contexts[key] = context
        return Graph.retrieve(context, name, signature), interface

    def _require_fit(self, contents: Contents, attributes: Mapping[str, str | int]) -> None:
        backend = self._backend
        if (version := attributes.get(_VERSION, INTERFACE_VERSION)) != INTERFACE_VERSION:
            raise QnnError(f"the context has interface version {version}, not {INTERFACE_VERSION}")
        for build in (contents.build, attributes.get("ep_sdk_version") or contents.build):
            if build != backend.build:
                raise QnnError(
                    f"the context was made by QNN library build {build}, not by {backend.build}"
                )
        # 0 in a binary suits any SoC. On a real device, 0 leaves the check to the library.
        if contents.soc_model and backend.soc_model not in (0, contents.soc_model):
            raise QnnError(
                f"the context was made for SoC model {contents.soc_model}, and this session's "
                f"soc_model is {backend.soc_model}"
            )


def _interface_by_name(
    signature: Signature, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> Interface:
    """For a context of ONNX Runtime's, whose tensors have the names of the node's values."""
    positions = dict(zip(_matched(signature.inputs, inputs), range(len(inputs))))
    results = _matched(signature.outputs, outputs)
    limits = [(name, input_limit(name, signature.inputs[name].dtype)) for name in positions]
    limits += [(n, output_limit(n)) for n in results if signature.outputs[n].dtype.kind == "f"]
    return Interface(positions, results, limits)


def _matched(tensors: Mapping[str, Tensor], values: Sequence[ir.Value]) -> list[str]:
    names = [str(value.name) for value in values]
    # A lone tensor whose name differs can only be the lone value that has no tensor.
    spare = [name for name in tensors if name not in names]
    if len(tensors) != len(names) or len(spare) > 1:
        raise QnnError(f"the context has the tensors {list(tensors)}, but the node has {names}")
    return [name if name in tensors else spare[0] for name in names]


def _require_sizes(
    signature: Signature,
    interface: Interface,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
) -> None:
    if len(interface.outputs) != len(outputs) or max(interface.inputs.values()) >= len(inputs):
        raise QnnError("the context has other inputs or outputs than the node")
    pairs = [(tensor, inputs[interface.inputs[name]]) for name, tensor in signature.inputs.items()]
    pairs += zip((signature.outputs[name] for name in interface.outputs), outputs)
    for tensor, value in pairs:
        shape = static_shape(value)
        dtype = numpy_dtype(value.dtype) if value.dtype else tensor.dtype
        same_kind = tensor.quant or (dtype.kind == "f") == (tensor.dtype.kind == "f")
        if not same_kind or (shape is not None and not _same_layout(shape, tensor.shape)):
            raise QnnError(
                f"the context was compiled for {tensor.dtype}{list(tensor.shape)}, but "
                f"{value.name!r} is {dtype}{list(shape or ())}"
            )


def _same_layout(declared: tuple[int, ...], compiled: tuple[int, ...]) -> bool:
    """Scalars, and tensors of a rank that QNN lacks, cross as vectors."""
    return compiled in (declared, (math.prod(declared),))
