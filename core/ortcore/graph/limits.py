"""Limits that keep a hostile or damaged model from taking all time or memory at load."""

# Bodies of If, Loop and Scan within one another.
MAX_NESTING = 30
# Local functions calling one another.
MAX_CALL_DEPTH = 100
# Nodes that inlining local functions may add.
MAX_INLINED_NODES = 1_000_000
# Gradient nodes within the body of one, at any depth.
MAX_INNER_GRADIENTS = 16
# The dense size of all sparse tensors.
MAX_SPARSE_BYTES = 2**30

# A node is folded only if its results are this small, or not much larger than its operands.
FOLD_NODE_BYTES = 16 * 2**20
FOLD_GROWTH = 4
# All results together: this, plus FOLD_GROWTH times the weights. The rest is left to each run.
FOLD_TOTAL_BYTES = 128 * 2**20
# Compilers allocate and fill tensors of known size: with one this large, they wait for a call.
COMPILE_AT_LOAD_ELEMENTS = 2**27
# Longer strings are not joined at load, and each string of a result counts as this many bytes.
FOLD_STRING_LENGTH = 1024
