"""Definitions of the operators that ONNX Runtime has and the standard does not.

Each gives its outputs' types and shapes, and raises ValueError for a malformed node so that no
vendor's library is handed one.
"""

from ortcore_numpy.definitions import attention, classical, dense, quantized

OPERATORS = (*attention.OPERATORS, *classical.OPERATORS, *dense.OPERATORS, *quantized.OPERATORS)
