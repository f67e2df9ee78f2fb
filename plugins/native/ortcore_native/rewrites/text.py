"""StringNormalizer, Tokenizer, Flatten and TfIdfVectorizer as one node, which makes no strings."""

import re
from typing import Any

import onnx_ir as ir

from ortcore.plugin import (
    Unsupported,
    attributes,
    dims,
    feeds_only,
    only_reader,
    rank,
    read_only_by,
)
from ortcore_native.kernels.ml.alphabets import splitting
from ortcore_native.lowering.strings import checked_strings
from ortcore_native.lowering.table import MICROSOFT
from ortcore_native.rewrites.editing import replace_with

OPERATORS = {("", "StringNormalizer"), (MICROSOFT, "Tokenizer")}

# Languages in which dotted and dotless i are separate letters.
_TURKIC = r"(?i)(tr|az|turkish)(?![a-z])"
_ALONE = "strings are changed and split only on their way to a TfIdfVectorizer"


def _is_tokenizer(node: ir.Node | None) -> bool:
    return node is not None and (node.domain, node.op_type) == (MICROSOFT, "Tokenizer")


def _check_normalizer(given: dict[str, Any]) -> None:
    if given["case_change_action"] not in ("NONE", "LOWER", "UPPER"):
        raise Unsupported(f"case_change_action cannot be {given['case_change_action']!r}")
    (locale, *_) = checked_strings([given.get("locale", ""), *given.get("stopwords", ())])
    if re.match(_TURKIC, locale):
        raise Unsupported(f"the locale {locale!r} has its own rules for case")


def word_counting(node: ir.Node) -> list[ir.Node]:
    """The nodes that count words together with this one of `OPERATORS`, in order.

    Raises `Unsupported` if they cannot be fused.
    """
    tokenizer = node if _is_tokenizer(node) else only_reader(node.outputs[0])
    if tokenizer is None or not _is_tokenizer(tokenizer):
        raise Unsupported(_ALONE, "operator")
    normalizer = feeds_only(tokenizer.inputs[0], "StringNormalizer")
    flatten = read_only_by(tokenizer.outputs[0], "Flatten")
    vectorizer = read_only_by((flatten or tokenizer).outputs[0], "TfIdfVectorizer")
    if vectorizer is None or node not in (tokenizer, normalizer):
        raise Unsupported(_ALONE, "operator")
    documents = (normalizer or tokenizer).inputs[0]
    is_column = flatten and not normalizer and (dims(documents) or ())[1:] == (1,)
    if not (rank(documents) == 1 or is_column) or (flatten and attributes(flatten)["axis"] != 1):
        raise Unsupported("its input is not known to be one document for each row", "shape")
    if normalizer:
        _check_normalizer(attributes(normalizer))
    given = attributes(tokenizer)
    if given.get("mark") or given.get("pad_value") in attributes(vectorizer).get(
        "pool_strings", ()
    ):
        raise Unsupported("it marks or pads its rows with tokens that may be counted")
    pattern, *separators = checked_strings(
        [given.get("tokenexp", ""), *given.get("separators", ())]
    )
    splitting(pattern, separators, given.get("mincharnum", 0))
    return [member for member in (normalizer, tokenizer, flatten, vectorizer) if member]


def fuse_word_counting(node: ir.Node) -> bool:
    if not _is_tokenizer(node):
        return False
    group = word_counting(node)
    given = {name: value for member in group for name, value in member.attributes.items()}
    replace_with(group[-1], "CountWords", group[0].inputs, **given)
    return True
