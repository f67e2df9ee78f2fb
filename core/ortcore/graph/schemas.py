"""Operator definitions: the standard's, and those that plugins add."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

# An output's element type and shape. Either may be None, as may any dimension.
TensorInfo: TypeAlias = tuple[ir.DataType | None, Sequence[int | None] | None]


@dataclass(frozen=True)
class Operator:
    """An operator that the standard does not define.

    `infer` gives each output's type and shape, so that the nodes after it can be claimed. It
    raises ValueError for a malformed node, which then reaches no provider.
    """

    domain: str
    op_type: str
    infer: Callable[[ir.Node], Sequence[TensorInfo]]
    required_inputs: tuple[int, ...] = (0,)
    required_attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Schema:
    """A standard operator at one version."""

    definition: onnx.defs.OpSchema
    version: int
    defaults: Mapping[str, Any]


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """The definition in force at `opset`, if the standard has one."""
    try:
        definition = onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    defaults = {
        name: _plain(onnx.helper.get_attribute_value(attribute.default_value))
        for name, attribute in definition.attributes.items()
        if attribute.default_value.type
    }
    return Schema(definition, definition.since_version, defaults)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def newest_opsets() -> Mapping[str, int]:
    """The newest version of each standard domain that the installed onnx defines."""
    return {domain: high for domain, (_, high) in onnx.defs.C.schema_version_map().items()}
