"""ONNX's node cases through saved packages: `python -m tests.plugins.coreml.cases`.

The cases feed everything as inputs of fixed shapes, which few models do. So each can also be run
with its later inputs as constants, and with dynamic shapes as well.
"""

import argparse
import dataclasses
import json
import sys

import numpy as np
import onnx

from ortcore.testing import node_cases, run_cases
from ortcore.testing.runner import print_outcomes
from tests.plugins.coreml.mac import NAME, pretend_in_worker

FORMS = ("given", "constants", "dynamic")


def in_form(case, form):
    if form == "given" or not all(isinstance(x, np.ndarray) for x in case.feed.values()):
        return case
    model = onnx.load_from_string(case.model)
    graph, feed = model.graph, dict(case.feed)
    for port in list(graph.input[1:]):
        graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(port.name), port.name))
        graph.input.remove(port)
    if form == "dynamic":
        for port in (*graph.input, *graph.output):
            for size in port.type.tensor_type.shape.dim:
                size.Clear()
    return dataclasses.replace(case, model=model.SerializeToString(), feed=feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--form", choices=FORMS, default="given")
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    parser.add_argument("--options", type=json.loads, default={}, help="the provider's, as JSON")
    parser.add_argument("--tolerance", type=float, default=0.0, help="least rtol and atol")
    parser.add_argument("--declined", action="store_true", help="list declined cases too")
    given = parser.parse_args()
    cases = [in_form(case, given.form) for case in node_cases(given.match)]
    outcomes = run_cases(
        [(NAME, given.options)],
        cases,
        strict=True,
        tolerance=given.tolerance,
        setup=pretend_in_worker,
    )
    return print_outcomes(outcomes, declined=given.declined, width=500)


if __name__ == "__main__":
    sys.exit(main())
