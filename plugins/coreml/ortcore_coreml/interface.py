"""How a package's inputs and outputs map to a partition's. Plain data, kept in the package."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ortcore_coreml.options import Range

# MIL's keywords, which coremltools would rename.
_RESERVED = re.compile(
    r"any|bool|program|func|tensor|list|dict|tuple|true|false|string|state|(bf|fp|u?int)\d+"
)
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class Input:
    name: str
    onnx_name: str
    dtype: str
    # The sizes that each axis may have. A scalar has no axes here, and one in the package.
    ranges: list[Range]
    # The least and greatest integer that it may hold, and the fault if it holds others.
    limits: list[tuple[int, int, str]]


@dataclass(frozen=True)
class Output:
    name: str
    onnx_name: str
    is_scalar: bool


@dataclass(frozen=True)
class Interface:
    inputs: list[Input]
    outputs: list[Output]
    # If there are faults, a further output has an entry for each: 1 voids the results.
    faults: list[str]
    faults_name: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Interface":
        inputs = [Input(**port) for port in fields["inputs"]]
        outputs = [Output(**port) for port in fields["outputs"]]
        return cls(inputs, outputs, fields["faults"], fields["faults_name"])

    @property
    def is_flexible(self) -> bool:
        return any(low != high for port in self.inputs for low, high in port.ranges)

    def flexible_inputs(self) -> Iterable[str]:
        """A sentence for each input whose shape may vary."""
        for port in self.inputs:
            if any(low != high for low, high in port.ranges):
                sizes = (str(a) if a == b else f"{a} to {b}" for a, b in port.ranges)
                yield f"{port.onnx_name!r} may have the shape [{', '.join(sizes)}]"


def plain_name(text: str, fallback: str) -> str:
    """`text` as a name that neither MIL nor a file system would change."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:_MAX_NAME_LENGTH]
    if not name[:1].isalpha() or _RESERVED.fullmatch(name):
        return f"{fallback}_{name}".rstrip("_")
    return name


def port_names(texts: Iterable[str]) -> list[str]:
    """Distinct plain names, which are the model's own wherever they can be."""
    names: dict[str, None] = {}
    for text in texts:
        name = plain_name(text, "value")
        while name in names:
            name = f"{name}_{len(names)}"
        names[name] = None
    return list(names)
