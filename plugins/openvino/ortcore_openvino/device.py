"""Which device the options name, and the properties that it compiles with."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Context, InvalidArgument
from ortcore_openvino import sdk
from ortcore_openvino.options import OpenVINOOptions

# These choose among the devices listed after a colon.
_VIRTUAL = ("AUTO", "HETERO", "MULTI")
_PRECISIONS = {"FP32": "f32", "ACCURACY": "f32", "FP16": "f16", "BF16": "bf16"}
# Kernels kept for the shapes seen so far. OpenVINO's own limit lets memory grow by gigabytes.
_KERNEL_CACHE_ENTRIES = 100
# Texts come in some hundred lengths, all of which recur. Each takes a few small kernels.
_KERNEL_CACHE_ENTRIES_FOR_TEXT = 1024
_NARROWED = frozenset(
    {
        *("MatMul", "Gemm", "Conv", "ConvTranspose", "FusedMatMul", "FusedGemm", "FusedConv"),
        *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
    }
)


class Target:
    def __init__(self, options: OpenVINOOptions) -> None:
        self.options = options
        self.name = options.device_type
        kind, _, listed = self.name.partition(":")
        self.members = listed.split(",") if kind in _VIRTUAL else [self.name]
        # Listing the devices loads every plugin of OpenVINO's, which the CPU alone does not need.
        if self.members != ["CPU"]:
            self._find_members(kind)
        if len(self.members) == 1:
            self.name = self.members[0]
        self.precision = _PRECISIONS[options.precision]
        self.notes: list[str] = []
        if self.is_cpu and self.precision != "f32":  # noqa: SIM102
            # Asked for a type that the CPU lacks, OpenVINO may pick a coarser one.
            if options.precision not in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
                self.precision = "f32"
                self.notes.append(f"computed in float32, since this CPU lacks {options.precision}")
        # OpenVINO narrows all nodes or none. To spare some, the others get Convert nodes.
        self._is_mixed = self.precision != "f32" and bool(options.fp32_nodes or options.fp32_ops)
        if all(member.startswith("NPU") for member in self.members):
            self.precision, self._is_mixed = "f16", False
        self._check_load_config()

    def _find_members(self, kind: str) -> None:
        present = list(sdk.core().available_devices)
        if kind == "AUTO" and self.members == [""]:
            # An NPU has only half precision, so it is used only when it is named.
            self.members = [name for name in present if not name.startswith("NPU")]
            self.members.sort(key=lambda name: name == "CPU")
            self.name = "AUTO:" + ",".join(self.members)
        known = {*present, *(f"{name}.0" for name in present), *map(_family, present)}
        for member in self.members:
            if member not in known:
                raise InvalidArgument(
                    f"OpenVINO has no device {member or self.name!r} on this machine. "
                    f"Devices present: {', '.join(present)}."
                )

    def _check_load_config(self) -> None:
        for member in self.members:
            if given := self._given(member):
                valid = sdk.core().get_property(member, "SUPPORTED_PROPERTIES")
                for key in given.keys() - {*valid, *_properties_we_set(member)}:
                    names = ", ".join(sorted(k for k, access in valid.items() if access != "RO"))
                    raise InvalidArgument(
                        f"load_config: OpenVINO's {member} has no property {key!r}. "
                        f"Valid properties: {names}."
                    )
                ov = sdk.openvino()
                x = ov.opset13.parameter([1], ov.Type.f32)
                try:
                    sdk.core().compile_model(ov.Model([ov.opset13.relu(x)], [x]), member, given)
                except RuntimeError as error:
                    raise InvalidArgument(f"load_config: {sdk.brief(error)}") from None

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"

    @property
    def is_exact_cpu(self) -> bool:
        return self.is_cpu and self.precision == "f32"

    @property
    def is_all_bfloat16(self) -> bool:
        return self.precision == "bf16" and not self._is_mixed

    def narrow_type(self, node: ir.Node) -> str | None:
        """The type to which Convert nodes narrow the operands that this node multiplies."""
        options = self.options
        if not self._is_mixed or node.op_type not in _NARROWED or node.name in options.fp32_nodes:
            return None
        kinds = {node.op_type, *(("MatMul", "Softmax") if node.op_type == "Attention" else ())}
        return self.precision if kinds.isdisjoint(options.fp32_ops) else None

    @property
    def asks_for_int8(self) -> bool:
        return bool(self.options.int8_nodes or self.options.int8_ops)

    def wants_int8(self, node: ir.Node) -> bool:
        options = self.options
        if node.name in options.fp32_nodes or node.op_type in options.fp32_ops:
            return False
        return node.name in options.int8_nodes or node.op_type in options.int8_ops

    @property
    def needs_fixed_shapes(self) -> bool:
        return any(member.startswith("NPU") for member in self.members)

    def identity(self) -> list[str]:
        """What a compiled model depends on besides its graph and properties."""
        facts = [sdk.openvino().get_version()]
        for member in self.members:
            for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES"):
                facts.append(str(sdk.core().get_property(member, key)).strip())
        return facts

    def properties(self, context: Context, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """`wanted` has one model's properties for the CPU. The user's `load_config` wins."""
        each = {member: self._for_member(member, context, wanted) for member in self.members}
        if len(each) == 1:
            return each[self.name]
        return {"DEVICE_PROPERTIES": each, **self._given(self.name.partition(":")[0])}

    def _for_member(self, member: str, context: Context, wanted: Mapping[str, Any]) -> Any:
        found = _properties_we_set(member)
        found["PERF_COUNT"] = context.profiling
        if not member.startswith("NPU"):
            as_built = sdk.openvino().Type.dynamic
            found["INFERENCE_PRECISION_HINT"] = as_built if self._is_mixed else self.precision
            found["NUM_STREAMS"] = self.options.num_streams
        if member == "CPU":
            if threads := self.options.num_of_threads or context.threads:
                found["INFERENCE_NUM_THREADS"] = threads
            found |= wanted
        return found | self._given(member)

    def _given(self, device: str) -> dict[str, Any]:
        config = self.options.load_config
        assert isinstance(config, dict)
        return {**config.get(_family(device), {}), **config.get(device, {})}


def cpu_properties_for(graph: ir.Graph) -> dict[str, Any]:
    """The CPU's properties that suit this kind of model."""
    kinds = " ".join({node.op_type for node in graph})
    is_text = "Attention" in kinds and "Conv" not in kinds
    return {"CPU_RUNTIME_CACHE_CAPACITY": _KERNEL_CACHE_ENTRIES_FOR_TEXT} if is_text else {}


def _family(device: str) -> str:
    return device.partition(".")[0]


def _properties_we_set(device: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if not device.startswith("NPU"):
        # Left alone, OpenVINO quantizes activations and attention's keys even at float32.
        found["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    if device == "CPU":
        found["CPU_RUNTIME_CACHE_CAPACITY"] = _KERNEL_CACHE_ENTRIES
        # Pinning would put every session and every process on the same first cores.
        found["ENABLE_CPU_PINNING"] = False
        # This kernel generator crashes on some graphs, and skips the rounding in a * b + c.
        found["SNIPPETS_MODE"] = "DISABLE"
    return found
