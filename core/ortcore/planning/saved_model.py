"""Saving a session's compiled partitions as an EPContext model. See docs/compiled-models.md."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import onnx
import onnx_ir as ir

from ortcore.contract.errors import Fail, InvalidArgument, warn
from ortcore.contract.provider import Compiled, Needs
from ortcore.graph import ep_context
from ortcore.graph.model import Model, Port
from ortcore.graph.names import Names
from ortcore.graph.nodes import Array, constant, constant_bytes, dims, reads
from ortcore.graph.ordering import sort_nodes
from ortcore.graph.serialize import to_proto
from ortcore.graph.types import type_to_proto
from ortcore.runtime.compiled import CompiledStage
from ortcore.runtime.deferred import DeferredStage
from ortcore.runtime.program import Call, Program

ENABLE, FILE_PATH, EMBED_MODE = "ep.context_enable", "ep.context_file_path", "ep.context_embed_mode"

# Protobuf stops at 2 GiB, so the weights that stay go to a file of their own past the first limit.
_MAX_INLINE_WEIGHT_BYTES = 2**28
_MAX_EMBEDDED_BYTES = 2**31 - 2**29
_SMALL_WEIGHT_BYTES = 1024
_ALIGNMENT = 64


class SavedPartition(NamedTuple):
    provider: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    compiled: Compiled


@dataclass
class Exported:
    """What a built program's providers could save, and a sentence for each partition left."""

    saved: list[SavedPartition] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ContextRequest:
    """The `ep.context_*` entries of a session, checked before anything is compiled."""

    path: Path
    embed: bool
    # How the side files' names start.
    stem: str

    @classmethod
    def of(cls, model: Model, config: Mapping[str, str]) -> Self | None:
        # Programs pass the same options again when they open the model that those wrote.
        if not _switch(config, ENABLE) or any(map(ep_context.is_context, model.graph)):
            return None
        if config.get(FILE_PATH):
            path = Path(config[FILE_PATH]).absolute()
            stem = path.stem
        elif model.path:
            stem = model.path.stem
            path = model.path.with_name(f"{stem}_ctx.onnx")
        else:
            raise InvalidArgument(f"A model that has no path needs {FILE_PATH} with {ENABLE}.")
        if os.path.lexists(path):
            raise Fail(
                f"The EPContext model {str(path)!r} exists already. Open it in place of the "
                f"original, remove it, or set {FILE_PATH} to another file."
            )
        return cls(path, _switch(config, EMBED_MODE), stem)

    def fulfil(self, model: Model, program: Program) -> None:
        exported = export_partitions(model, program)
        if not exported.saved:
            warn(f"{ENABLE} wrote nothing. {' '.join(dict.fromkeys(exported.left))}".strip())
            return
        write_context_model(model, exported.saved, self.path, embed=self.embed, stem=self.stem)


def _switch(config: Mapping[str, str], key: str) -> bool:
    if config.get(key, "0") not in ("0", "1"):
        raise InvalidArgument(f"The config entry {key} is {config[key]!r}, but must be 0 or 1.")
    return config.get(key) == "1"


def export_partitions(model: Model, program: Program) -> Exported:
    """Ask each partition of the outermost graph for its compiled form. `model` is prepared."""
    exported = Exported()
    for stage, inputs, outputs in _calls(program):
        if isinstance(stage, DeferredStage):
            if stage.needs is Needs.SHAPES:
                _require_fixed_shapes(model, stage.entry.provider)
            exported.left.append(f"{stage.entry.provider} compiles a partition only when called.")
        elif isinstance(stage, CompiledStage):
            name = stage.provider.name
            if (compiled := stage.executable.export()) is None:
                exported.left.append(f"{name} has no compiled form to save.")
            else:
                read, written = list(map(str, inputs)), list(map(str, outputs))
                exported.saved.append(SavedPartition(name, read, written, compiled))
    return exported


def _calls(program: Program) -> Iterator[Call]:
    """A partition that failed to compile is a program itself, over the same value names."""
    for call in program.calls:
        yield from _calls(call.stage) if isinstance(call.stage, Program) else [call]


def _require_fixed_shapes(model: Model, provider: str) -> None:
    for port in model.inputs:
        is_fixed = port.shape is not None and all(isinstance(size, int) for size in port.shape)
        if isinstance(port.type, ir.TensorType) and not is_fixed:
            shape = "no declared shape" if port.shape is None else f"the shape {list(port.shape)}"
            raise InvalidArgument(
                f"{provider} compiles for fixed shapes, but input {port.name!r} has {shape}. To "
                "save its work, fix each dynamic dimension with "
                "SessionOptions.add_free_dimension_override_by_name, or give `ortcore compile` "
                "the input's shape."
            )


def write_context_model(
    model: Model,
    saved: Sequence[SavedPartition],
    path: Path,
    *,
    embed: bool = False,
    stem: str | None = None,
) -> list[Path]:
    """Write the prepared `model` with an EPContext node for each saved partition.

    Returns the model's path, then those of its side files, whose names start with `stem`.
    Existing files are replaced, and only once all the new ones are complete.
    """
    stem = path.stem if stem is None else stem
    if embed and sum(len(part.compiled.data) for part in saved) > _MAX_EMBEDDED_BYTES:
        raise Fail(f"The compiled model is too large to embed: set {EMBED_MODE} to 0.")
    proto, files = _remainder(model, saved, f"{stem}_weights.bin")
    nodes, node_names = list(proto.graph.node), Names(node.name for node in proto.graph.node)
    labels = Names(["weights"])
    for part in saved:
        label = labels.fresh(_label(part.provider))
        file_name = None if embed else f"{stem}_{label}.bin"
        name = node_names.fresh(str(part.compiled.attributes.get("partition_name", label)))
        nodes.append(_context_node(part, name, file_name))
        if file_name:
            files[file_name] = [part.compiled.data]
    outer = {value.name for value in (*proto.graph.input, *proto.graph.initializer)}
    nodes = sort_nodes(nodes, outer)
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    side_files = {path.with_name(name): chunks for name, chunks in files.items()}
    _write_files({**side_files, path: [proto.SerializeToString()]})
    return [path, *side_files]


def _label(provider: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", provider.removesuffix("ExecutionProvider").lower())


def _context_node(part: SavedPartition, name: str, file_name: str | None) -> onnx.NodeProto:
    given: dict[str, str | int | bytes] = {
        "source": part.provider,
        "partition_name": name,
        **{k: v if isinstance(v, str) else int(v) for k, v in part.compiled.attributes.items()},
        ep_context.VERSION: ep_context.FORMAT_VERSION,
    }
    given[ep_context.CHECKSUM] = ep_context.context_checksum(part.compiled.data, given)
    given[ep_context.PAYLOAD] = file_name or part.compiled.data
    given |= {"embed_mode": int(file_name is None), "main_context": 1}
    node = onnx.helper.make_node(
        ep_context.OP_TYPE, part.inputs, part.outputs, name, domain=ep_context.DOMAIN
    )
    node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in given.items())
    return node


def _remainder(
    model: Model, saved: Sequence[SavedPartition], weights_file: str
) -> tuple[onnx.ModelProto, dict[str, list[bytes | Array]]]:
    """The model without the saved partitions, and the file for its weights if it needs one."""
    graph = model.graph
    computed = {name for part in saved for name in part.outputs}
    needed = {str(v.name) for v in graph.outputs} | {name for p in saved for name in p.inputs}
    kept = []
    for node in reversed(graph):
        if any(value.name in needed and value.name not in computed for value in node.outputs):
            kept.append(node)
            needed.update(str(value.name) for value in reads(node))
    weights = [value for name, value in graph.initializers.items() if name in needed]
    view = ir.GraphView(
        graph.inputs,
        graph.outputs,
        nodes=kept[::-1],
        initializers=weights,
        opset_imports={ep_context.DOMAIN: 1, **graph.opset_imports},
    )
    is_large = sum(map(constant_bytes, weights)) > _MAX_INLINE_WEIGHT_BYTES
    proto, apart = to_proto(view, inline_bytes=_SMALL_WEIGHT_BYTES if is_large else None)  # type: ignore[arg-type]
    _declare(proto, model, computed)
    chunks = _place_weights(proto.graph, apart, weights_file)
    for tensor in proto.graph.initializer:
        array = constant(graph.initializers[tensor.name])
        assert array is not None
        tensor.metadata_props.add(key=ep_context.CHECKSUM, value=ep_context.weight_checksum(array))
    return proto, {weights_file: chunks} if chunks else {}


def _declare(proto: onnx.ModelProto, model: Model, computed: set[str]) -> None:
    """What callers see of the model, and the types and shapes of what the contexts compute."""
    about, graph = model.metadata, proto.graph
    proto.producer_name, proto.domain = about.producer_name, about.domain
    proto.doc_string, proto.model_version = about.description, about.version
    graph.name, graph.doc_string = about.graph_name or graph.name, about.graph_description
    onnx.helper.set_model_props(proto, about.custom_metadata_map)
    del graph.input[:], graph.output[:]
    graph.input.extend(map(_value_info, model.inputs))
    graph.output.extend(map(_computed_output, model.outputs, model.graph.outputs))
    graph.value_info.extend(
        _value_info(Port(str(value.name), value.type, dims(value)))
        for node in model.graph
        for value in node.outputs
        if value.name in computed and not value.is_graph_output()
    )


def _computed_output(port: Port, value: ir.Value) -> onnx.ValueInfoProto:
    """A context's declared sizes are believed, so those that inference did not confirm go."""
    sizes = dims(value)
    if sizes is None or port.shape is None:
        return _value_info(Port(port.name, port.type, sizes))
    shape = tuple(d if isinstance(d, str) else size for d, size in zip(port.shape, sizes))
    return _value_info(Port(port.name, port.type, shape))


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=port.name, type=type_to_proto(port.type, port.shape))


def _place_weights(
    graph: onnx.GraphProto, weights: Mapping[str, Array], location: str
) -> list[bytes | Array]:
    chunks: list[bytes | Array] = []
    offset = 0
    for name, array in weights.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        if data := tensor.raw_data:  # Strings have no external form.
            onnx.external_data_helper.set_external_data(tensor, location, offset, len(data))
            tensor.ClearField("raw_data")
            is_packed = len(data) != array.nbytes
            chunks += [
                data if is_packed else array.ravel().view("u1"),
                bytes(-len(data) % _ALIGNMENT),
            ]
            offset += len(data) + len(chunks[-1])
        graph.initializer.append(tensor)
    return chunks


def _write_files(files: Mapping[Path, Sequence[bytes | Array]]) -> None:
    partial = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, chunks in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial[path].open("xb") as file:
                file.writelines(chunks)  # type: ignore[arg-type]
        for path in files:
            partial[path].replace(path)
    except OSError as error:
        raise Fail(f"The compiled model cannot be written to {str(path)!r}: {error}") from None
    finally:
        for leftover in filter(os.path.exists, partial.values()):
            leftover.unlink()
