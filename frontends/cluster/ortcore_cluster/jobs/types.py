"""One Arrow type for a column whose pieces differ, chosen so that no value changes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

# What Arrow raises for values that fit no type, or not the one asked for.
MISFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError)
TEXT = pa.string()

# Structs with different fields merge into one with them all. It may grow by this factor.
_MAX_GROWTH = 16


def children(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(at).type for at in range(kind.num_fields)]


def _leaves(kind: pa.DataType) -> int:
    return sum(map(_leaves, children(kind))) or 1


def common_types(kinds: Iterable[pa.DataType]) -> list[pa.DataType]:
    """The types that may hold all these columns, the likeliest first. Text, the last, always does.

    Whether the others do depends on the values: int64 and uint64 fit in either, or in neither.
    """
    known = [kind for kind in dict.fromkeys(kinds) if not pa.types.is_null(kind)] or [pa.null()]
    if len(known) == 1:
        return list(dict.fromkeys([*known, TEXT]))
    if not all(map(pa.types.is_dictionary, known)):
        known = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in known]
    if all(pa.types.is_timestamp(kind) and kind.tz for kind in known):
        zones = {kind.tz for kind in known}
        known = [pa.timestamp(kind.unit, "UTC") for kind in known] if len(zones) > 1 else known
    try:
        schemas = [pa.schema([("column", kind)]) for kind in known]
        merged = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except MISFIT:
        return [TEXT]
    if _leaves(merged) > _MAX_GROWTH * max(map(_leaves, known)):
        return [TEXT]
    flat = [kind for kind in known if not pa.types.is_nested(kind)]
    return list(dict.fromkeys([merged, *flat, TEXT]))


def converted(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Raises one of MISFIT if a value would change."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if pa.types.is_dictionary(column.type) and not pa.types.is_dictionary(kind):
        return converted(column.dictionary_decode(), kind)
    if kind == TEXT:
        return _column_as_text(column)
    result = column.cast(kind)
    if not _is_exact(column, result):
        raise pa.ArrowInvalid(f"{kind} does not hold these values of {column.type}")
    return result


def _is_exact(column: pa.Array, result: pa.Array) -> bool:
    """Arrow's safe casts still round floats and decimals."""
    before, after = column.type, result.type
    if pa.types.is_floating(before) and pa.types.is_floating(after):
        return bool(after.bit_width >= before.bit_width)
    if pa.types.is_nested(before):
        return str(after).count("decimal") >= str(before).count("decimal")
    return bool(result.cast(before).equals(column))


def fits(column: pa.Array, kind: pa.DataType) -> bool:
    try:
        converted(column, kind)
    except MISFIT:
        return False
    return True


def joined(pieces: Sequence[pa.Array]) -> pa.Array:
    """A copy, which shares no buffer with the larger arrays that the pieces were sliced from."""
    for kind in common_types(piece.type for piece in pieces)[:-1]:
        try:
            return pa.concat_arrays([converted(piece, kind) for piece in pieces])
        except MISFIT:
            continue
    return pa.concat_arrays([converted(piece, TEXT) for piece in pieces])


def _column_as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        return column.cast(TEXT)
    return as_text(column.to_pylist())


def as_text(values: Iterable[Any]) -> pa.Array:
    """Text stays as it is, and any other value becomes JSON."""
    texts = (
        v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str)
        for v in values
    )
    return pa.array([text and writable(text) for text in texts], TEXT)


def writable(text: str) -> str:
    """Escapes what UTF-8 lacks: half a surrogate pair, which also stands for an undecoded byte."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def dictionaries(column: pa.Array) -> Iterator[pa.DictionaryArray]:
    """The categorical arrays within a column."""
    if isinstance(column, pa.DictionaryArray):
        yield column
    elif isinstance(column, pa.StructArray):
        for child in column.flatten():
            yield from dictionaries(child)
    elif pa.types.is_nested(column.type) and hasattr(column, "values"):
        yield from dictionaries(column.values)


def with_wide_codes(kind: pa.DataType) -> pa.DataType:
    """The type with 32-bit codes in its categoricals."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(with_wide_codes(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(with_wide_codes(kind.key_type), with_wide_codes(kind.item_type))
    if not hasattr(kind, "value_field"):
        return kind
    item = kind.value_field.with_type(with_wide_codes(kind.value_type))
    if pa.types.is_large_list(kind):
        return pa.large_list(item)
    return pa.list_(item, getattr(kind, "list_size", -1))
