"""The provider's options, under ONNX Runtime's names where it has them."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ortcore.plugin import ProviderOptions

INT8_OPS = ("MatMul", "Gemm")
_OLD_FORM = re.compile(r"(.+)_(FP32|FP16)")


@dataclass(frozen=True, kw_only=True)
class OpenVINOOptions(ProviderOptions):
    """docs/openvino.md explains each."""

    device_type: str = "CPU"
    precision: Literal["FP32", "FP16", "BF16", "ACCURACY"] = "FP32"
    fp32_nodes: tuple[str, ...] = ()
    fp32_ops: tuple[str, ...] = ()
    int8_nodes: tuple[str, ...] = ()
    int8_ops: tuple[str, ...] = ()
    num_of_threads: int = 0
    num_streams: int = 1
    cache_dir: str | None = None
    load_config: dict[str, Any] | str = field(default_factory=dict)
    fuse_dynamic_quantization: bool = False
    specialize_after: int = 0
    specialize_bytes: int = 2**29

    def __post_init__(self) -> None:
        for name in ("num_of_threads", "specialize_after", "specialize_bytes"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative.")
        if self.num_streams < 1:
            raise ValueError("num_streams must be at least 1.")
        for op_type in set(self.int8_ops).difference(INT8_OPS):
            raise ValueError(f"int8_ops may hold {' and '.join(INT8_OPS)}, not {op_type!r}.")
        device = self.device_type.upper().replace(" ", "")
        if old := _OLD_FORM.fullmatch(device):
            device = old[1]
            if self.precision == "FP32":
                object.__setattr__(self, "precision", old[2])
        object.__setattr__(self, "device_type", device)
        object.__setattr__(self, "load_config", _properties_by_device(self.load_config))


def _properties_by_device(given: dict[str, Any] | str | None) -> dict[str, Any]:
    """ONNX Runtime takes JSON text, and in older releases the path of a JSON file."""
    found: Any = given or {}
    if isinstance(found, str):
        try:
            found = json.loads(found if found.lstrip()[:1] in "{[" else Path(found).read_text())
        except (OSError, ValueError) as error:
            raise ValueError(f"load_config is neither JSON nor a JSON file: {error}.") from None
    if not isinstance(found, dict) or not all(isinstance(v, dict) for v in found.values()):
        raise ValueError('load_config must map devices to properties: {"CPU": {"NAME": "VALUE"}}.')
    return found
