"""The table of operations, each with the types and constness that iOS 17 defines for it."""

import inspect

import numpy as np

F = ("float16", "float32")
I = ("int32",)
B = ("bool",)
OPERATIONS = {}


class Violation(Exception):
    """The program, or a call, breaks a rule. Not a RuntimeError, so no fallback hides it."""


def need(condition, rule):
    if not condition:
        raise Violation(rule)


class Operation:
    def __init__(self, function, types, same):
        self.function, self.types, self.same = function, types, same
        self.signature = inspect.signature(function)

    def __call__(self, arguments, constants):
        try:
            self.signature.bind(**arguments)
        except TypeError as error:
            raise Violation(str(error)) from None
        given = {}
        for name, value in arguments.items():
            arrays = value if isinstance(value, list) else [value]
            allowed = self.types.get(name)
            for array in arrays if allowed else ():
                need(array.dtype.name in allowed, f"{name} is {array.dtype}, not of {allowed}")
            if self.signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
                need(name in constants, f"{name} must be constant")
            given[name] = value if allowed else value.tolist()
        dtypes = {arguments[name].dtype for name in self.same if name in arguments}
        need(len(dtypes) <= 1, f"{self.same} must have one type")
        with np.errstate(all="ignore"):
            return self.function(**given)


def operation(*names, same="", **types):
    """Keyword-only parameters must be constant. Those given no types arrive as Python values."""

    def register(function):
        for name in names or [function.__name__.rstrip("_")]:
            OPERATIONS[name] = Operation(function, types, same.split())
        return function

    return register


def axis_of(axis, rank):
    need(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def broadcast(*arrays):
    try:
        return np.broadcast_arrays(*arrays)
    except ValueError as error:
        raise Violation(str(error)) from None


def wide(x):
    """Floats are computed in at least float32, and integers without overflow."""
    return x.astype(np.float32 if x.dtype.kind == "f" else np.int64, copy=False)
