"""The standard's operator definitions."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

# Sessions that were pickled in format 1 look for it here.
from ortcore.contract.operators import Operator as Operator


@dataclass(frozen=True)
class Schema:
    """A standard operator at one version."""

    definition: onnx.defs.OpSchema
    version: int
    defaults: Mapping[str, Any]
    attribute_types: Mapping[str, ir.AttributeType]
    required_attributes: tuple[str, ...]
    required_inputs: tuple[int, ...]
    input_range: tuple[int, int]
    output_range: tuple[int, int]
    # The number of outputs is part of the node's meaning, so unnamed ones count too.
    variadic: bool
    is_function: bool


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """The definition in force at `opset`, if the standard has one."""
    try:
        # Its stubs lack much of the class.
        definition: Any = onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    attributes = definition.attributes
    defaults = {
        name: _plain(onnx.helper.get_attribute_value(attribute.default_value))
        for name, attribute in attributes.items()
        if attribute.default_value.type
    }
    option = onnx.defs.OpSchema.FormalParameterOption
    return Schema(
        definition,
        definition.since_version,
        defaults,
        {name: ir.AttributeType(int(attribute.type)) for name, attribute in attributes.items()},
        tuple(name for name, attribute in attributes.items() if attribute.required),
        tuple(i for i, formal in enumerate(definition.inputs) if formal.option == option.Single),
        (definition.min_input, definition.max_input),
        (definition.min_output, definition.max_output),
        any(formal.option == option.Variadic for formal in definition.outputs),
        definition.has_function or definition.has_context_dependent_function,
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def newest_opsets() -> Mapping[str, int]:
    """The newest version of each standard domain that the installed onnx defines."""
    return {domain: high for domain, (_, high) in onnx.defs.C.schema_version_map().items()}
