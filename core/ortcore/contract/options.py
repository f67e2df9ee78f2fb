"""Provider options: from a user's dict to a typed, frozen dataclass, and back."""

import dataclasses
import json
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from ortcore.contract.errors import InvalidArgument

_TRUTH = {"1": True, "true": True, "0": False, "false": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedPrecision:
    """The names of the options that set precision node by node. `tune` uses those that exist."""

    # Takes the names of nodes to keep exact while other options lower the precision.
    exact_nodes: str = ""
    # Takes the operator types to quantize. Their second input is the weights.
    quantized_ops: str = ""
    # Takes the names of nodes to quantize, in place of `quantized_ops`.
    quantized_nodes: str = ""
    # The two precisions, as `tune` names them in its report.
    exact_label: str = "float32"
    quantized_label: str = "int8"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProviderOptions:
    """Base of every provider's options.

    A field may be bool, int, float, str, a Literal, `tuple[str, ...]`, `dict[str, Any]` or one
    of those or None. `__post_init__` may raise ValueError for rules that span fields.
    """

    exclude_ops: tuple[str, ...] = ()
    exclude_nodes: tuple[str, ...] = ()

    # By default, the names that version 1 of the contract reserves for these meanings.
    mixed_precision: ClassVar[MixedPrecision] = MixedPrecision(
        exact_nodes="fp32_nodes", quantized_ops="int8_ops", quantized_nodes="int8_nodes"
    )


OptionsT = TypeVar("OptionsT", bound=ProviderOptions)


def parse_options(kind: type[OptionsT], given: Mapping[str, Any], provider: str) -> OptionsT:
    """Check `given`, accepting ONNX Runtime's string forms such as "1" and "True"."""
    hints = typing.get_type_hints(kind)
    valid = [field.name for field in dataclasses.fields(kind)]
    values = {}
    for key, value in given.items():
        if key not in valid:
            raise InvalidArgument(
                f"{provider} has no option {key!r}. Valid options: {', '.join(sorted(valid))}."
            )
        try:
            values[key] = _convert(value, hints[key])
        except (ValueError, TypeError, KeyError):
            raise InvalidArgument(
                f"{provider} option {key!r} is {value!r}, but must be {_expected(hints[key])}."
            ) from None
    try:
        return kind(**values)
    except ValueError as error:
        raise InvalidArgument(f"{provider}: {error}") from None


def options_as_strings(options: ProviderOptions) -> dict[str, str]:
    """The options in ONNX Runtime's all-strings form, which `parse_options` reads back."""
    return {key: _as_string(value) for key, value in dataclasses.asdict(options).items()}


def _as_string(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, tuple):
        return ",".join(value)
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None or value == "":
            return None
        # Beside another type, str takes the text and paths that are to be read later.
        is_text = str in arguments and isinstance(value, str | os.PathLike)
        return _convert(value, str if is_text else arguments[0])
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[str(value).lower()]
    if origin is tuple:
        items = value.split(",") if isinstance(value, str) else value
        return tuple(str.strip(item) for item in items if str.strip(item))
    if origin is dict:
        return dict(json.loads(value or "{}") if isinstance(value, str) else value)
    if hint is bool:
        return _TRUTH[str(value).lower()]
    if hint is str:
        return os.fsdecode(value) if isinstance(value, os.PathLike | str) else str(int(value))
    return hint(str(value))


def _expected(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _expected(arguments[0])
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    return {
        tuple: "a list of names or a comma-separated string",
        dict: "a dict or a JSON object",
        bool: "one of True, False, 1, 0",
        int: "an integer",
        float: "a number",
        str: "a string",
    }[origin or hint]
