"""Replacing what exporters spell out by single nodes, before a partition is lowered."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from ortcore.plugin import bodies, narrow_to_row, remove_dead_nodes
from ortcore_native.rewrites import dequantization, quantized_movement, quantized_products
from ortcore_native.rewrites.attention import fuse_attention, measure_before_softmax
from ortcore_native.rewrites.normalization import fuse_layer_normalization, fuse_rms_normalization
from ortcore_native.rewrites.text import fuse_word_counting

_LIKE_STANDARD = {"Normalization": "LayerNormalization"}

# In order. Each looks at one node, and says whether it replaced something that ends there. The text
# is for `explain()`.
RULES: dict[str, Callable[[ir.Node], bool]] = {
    "softmaxes whose shape is taken from their input": measure_before_softmax,
    "attentions that the model spells out": fuse_attention,
    "layer normalizations": fuse_layer_normalization,
    "RMS normalizations": fuse_rms_normalization,
    "moves of codes in place of their floats": quantized_movement.move_codes,
    "concatenations of codes": quantized_movement.join_codes,
    "quantizations that undo a dequantization": quantized_movement.cancel_round_trip,
    "convolutions and matrix multiplications in integers": quantized_products.multiply_in_integers,
    "dequantizations that each reader does for itself": quantized_movement.unshare,
    "last layers that compute only the row that is read": partial(
        narrow_to_row, own=_LIKE_STANDARD
    ),
    "matrix multiplications on weights that stay quantized": dequantization.multiply_by_codes,
    "tables that are dequantized after a Gather": dequantization.gather_codes,
    "quantized matrices that are dequantized once": dequantization.fold_weights,
    "quantized filters that are dequantized once": dequantization.fold_filters,
    "tokenizers with the counting of their words": fuse_word_counting,
}


def rewrite(graph: ir.Graph) -> Counter[str]:
    """Apply the rules to the graph and its branches, and count what each did."""
    done = Counter[str]()
    for node in graph:
        for body in bodies(node).values():
            done += rewrite(body)
    if done:  # A branch may have been the last reader of a value out here.
        remove_dead_nodes(graph)
    for description, rule in RULES.items():
        if count := sum(rule(node) for node in list(graph)):
            done[description] += count
            remove_dead_nodes(graph)
    return done
