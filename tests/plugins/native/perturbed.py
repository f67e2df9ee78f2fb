"""`python -m tests.plugins.native.perturbed`: valid nodes, spoilt at random, before guard pages.

A size, some integers or an attribute of a generated case is changed. The native provider must then
refuse, or agree with the NumPy provider, which checks its operands: a crash is a memory fault.
"""

import argparse
import sys
import warnings
import zlib
from collections import Counter

import numpy as np

from ortcore import OrtcoreError, RuntimeException
from ortcore.testing import mismatch, open_session
from ortcore.testing.refusals import fallbacks_checked, one_line
from ortcore_native.provider import NativeProvider
from tests.differential import registry
from tests.plugins.native.conftest import guard_pages
from tests.plugins.native.support import NATIVE, NUMPY
from tests.worker import Died, Worker

FAULTS = ("crashed", "bug", "wrong")
_INTEGERS = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 7, 65, 2**31 - 1, 2**62, 2**63 - 1]


def _resized(array, random):
    shape = list(array.shape)
    if shape and random.random() < 0.85:
        axis = random.integers(len(shape))
        shape[axis] = random.choice(
            [0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]]
        )
    else:
        shape = shape[1:] if random.random() < 0.5 else [1, *shape]
    return np.resize(array, shape) if array.size or not array.dtype.hasobject else array


def _with_odd_integer(array, random):
    changed = array.copy()
    changed.flat[random.integers(array.size)] = np.array(random.choice(_INTEGERS)).astype(
        array.dtype
    )
    return changed


def _spoil_attribute(attribute, random):
    items = attribute.ints or attribute.floats or attribute.strings
    if attribute.type == attribute.INT:
        attribute.i = random.choice([attribute.i + 1, attribute.i - 1, *_INTEGERS])
    elif attribute.ints and random.random() < 0.6:
        attribute.ints[random.integers(len(items))] = random.choice(_INTEGERS)
    elif len(items) > 1:
        del items[random.integers(len(items))]


def spoilt(op_type, seed):
    random = np.random.default_rng([zlib.crc32(op_type.encode()), seed])
    case, *_ = registry.generate(op_type, seed)
    integers = [name for name, x in case.inputs.items() if x.dtype.kind in "iu" and x.size]
    attributes = [attribute for node in case.nodes for attribute in node.attribute]
    way = random.choice(
        ["size"] * 2 + ["integer"] * bool(integers) + ["attribute"] * bool(attributes)
    )
    if way == "attribute":
        _spoil_attribute(attributes[random.integers(len(attributes))], random)
    elif case.inputs:
        name = random.choice(integers if way == "integer" else list(case.inputs))
        change = _with_odd_integer if way == "integer" else _resized
        case.inputs[name] = change(np.asarray(case.inputs[name]), random)
    return case, *case.build(random)


def _answer(model, feed, provider):
    """None for an error of the kind that bad input should cause."""
    try:
        with fallbacks_checked():
            return open_session(model, [provider], strict=True).run(None, feed)
    except OrtcoreError as error:
        if isinstance(error, RuntimeException) and provider == NATIVE and NUMPY not in str(error):
            raise
        return None


def judge(op_type, seed):
    _, model, feed = spoilt(op_type, seed)
    try:
        actual = _answer(model, feed, NATIVE)
    except Exception as error:
        return "bug", one_line(error)
    if actual is None:
        return "refused", ""
    if (expected := _answer(model, feed, NUMPY)) is None:
        return "lenient", ""
    fault = mismatch(actual, expected, 5e-2, 5e-2)
    return ("wrong", fault) if fault else ("right", "")


def _setup():
    guard_pages()
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        import resource

        # A spoilt size may ask for all the memory that there is.
        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))


def verdicts(seeds, pattern=""):
    taken = {op_type for _, op_type in NativeProvider.operators()}
    with Worker(_setup) as worker:
        for op_type in filter(taken.__contains__, registry.operators(pattern)):
            for seed in seeds:
                try:
                    yield op_type, seed, *worker.call(judge, op_type, seed)
                except Died as death:
                    yield op_type, seed, "crashed", str(death)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression for operators")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FIRST", "END"))
    parser.add_argument("--show", action="store_true", help="print each case that is listed")
    given = parser.parse_args()
    totals = Counter()
    for op_type, seed, status, detail in verdicts(range(*given.seeds), given.match):
        totals[status] += 1
        if status in (*FAULTS, "lenient"):
            print(status, op_type, seed, detail[:200], flush=True)
            if given.show:
                print(spoilt(op_type, seed)[0])
    print(dict(totals))
    return int(any(totals[status] for status in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
