"""Running one random graph on some providers, and saying what came of it."""

import warnings
from typing import NamedTuple

import numpy as np

from ortcore.errors import FallbackWarning
from ortcore.testing import open_session
from tests.random_graphs import bounds
from tests.random_graphs.steps import draw
from tests.worker import Died, Worker

FAULTS = ("wrong", "drifts", "error", "crashed")
# The bounds count one rounding for each operation, and kernels take a few.
SLACK = 4


class Verdict(NamedTuple):
    """The status is "right", "fell back" (right too, on a later provider) or one of FAULTS."""

    seed: int
    status: str
    detail: str = ""

    def __str__(self):
        return f"seed {self.seed} {self.status}: {self.detail}"


def judge(seed, providers):
    graph, outputs = draw(seed)
    model, feeds = graph.model(outputs)
    with warnings.catch_warnings(record=True) as seen, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        try:
            session = open_session(model, providers)
            answers = [session.run(None, feed) for feed in (*feeds, feeds[0])]
        except Exception as error:
            return Verdict(seed, "error", f"{type(error).__name__}: {error}")
        for call, answer in enumerate(answers[:-1]):
            for tensor, actual in zip(outputs, answer, strict=True):
                if fault := _fault(actual, tensor, call):
                    return Verdict(seed, "wrong", f"feed {call}, output {tensor.name}: {fault}")
    if any(a.tobytes() != b.tobytes() for a, b in zip(answers[0], answers[-1])):
        return Verdict(seed, "drifts", "the first feed got other bits the second time")
    fallbacks = [each.message for each in seen if issubclass(each.category, FallbackWarning)]
    if bugs := [warning.__cause__ for warning in fallbacks if warning.__cause__]:
        return Verdict(seed, "error", repr(bugs[0]))
    if fallbacks:
        return Verdict(seed, "fell back", str(fallbacks[0]).splitlines()[0])
    return Verdict(seed, "right")


def _fault(actual, tensor, call):
    if actual.dtype != tensor.dtype:
        return f"its type is {actual.dtype}"
    return bounds.difference(actual, tensor.values[call], SLACK)


def verdicts(seeds, providers, setup=None):
    with Worker(setup) as worker:
        for seed in seeds:
            try:
                yield worker.call(judge, seed, providers)
            except Died as death:
                yield Verdict(seed, "crashed", str(death))
