"""The generators, by the operator that they exercise."""

import functools
import importlib
import pkgutil
import re

from tests.differential.draw import Draw

_GENERATORS = {}


def generates(*op_types, domain="", rare=False):
    """Decorate a function from a `Draw` to a `Case`.

    An operator's generators take turns by seed, and a `rare` one gets a fifth as many.
    """

    def decorate(generator):
        for op_type in op_types:
            _GENERATORS.setdefault(op_type, []).extend([(domain, generator)] * (1 if rare else 5))
        return generator

    return decorate


@functools.cache
def _generators():
    package = importlib.import_module("tests.differential.generators")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return {
        name: sorted(found, key=lambda entry: (entry[1].__module__, entry[1].__name__))
        for name, found in _GENERATORS.items()
    }


def operators(pattern=""):
    return sorted(name for name in _generators() if re.search(pattern, name))


def generate(op_type, seed):
    """The case, its model and its feed: always the same for these arguments."""
    candidates = _generators()[op_type]
    # Striding by a prime lets the first few seeds reach every generator.
    domain, generator = candidates[seed * 7 % len(candidates)]
    draw = Draw(op_type, domain, seed)
    case = generator(draw)
    return (case, *case.build(draw.random))
