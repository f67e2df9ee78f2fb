"""What a provider tells `tune` about its options."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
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
