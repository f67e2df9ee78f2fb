"""Running one generated case, and deciding what its results mean."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

from ortcore.errors import OrtcoreError, RuntimeException
from ortcore.planning.settings import STRICT_ENTRY
from ortcore.testing import mismatch, run_model
from ortcore.testing.refusals import fallbacks_checked, is_refusal, one_line
from tests.differential.case import NODE_NAME, ORT, REFERENCE
from tests.differential.registry import generate

NUMPY = "NumPyExecutionProvider"
FAULTS = ("wrong", "error", "crashed")
# Relative tolerances; the absolute ones are a tenth of these. Attributes are float32, which limits
# how closely two float64 results can agree.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


class Verdict(NamedTuple):
    """`status` is one of FAULTS, "agreed", "declined" (by a strict provider), "disputed" (one
    oracle agrees and the other does not) or "unchecked" (no oracle can run the case)."""

    op_type: str
    seed: int
    status: str
    detail: str = ""

    def __str__(self):
        return f"{self.status:9} {self.op_type} seed {self.seed}: {self.detail:.400}"


def _onnxruntime(model, feed):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    return [
        # It hands this one type back as bytes.
        y.view(ml_dtypes.float8_e4m3fn) if port.type == "tensor(float8e4m3fn)" else y
        for port, y in zip(session.get_outputs(), session.run(None, feed))
    ]


def _reference(model, feed):
    from onnx.reference import ReferenceEvaluator

    outputs = ReferenceEvaluator(model).run(None, {k: v.copy() for k, v in feed.items()})
    return [np.asarray(y) if isinstance(y, np.generic) else y for y in outputs]


ORACLES = {ORT: _onnxruntime, REFERENCE: _reference}


def attempt(run, *arguments, **options):
    """The outputs, or the exception."""
    try:
        with fallbacks_checked(), np.errstate(all="ignore"):
            return run(*arguments, **options)
    except Exception as error:
        return error


def difference(actual, expected, slack, least=0.0):
    if len(actual) != len(expected):
        return f"expected {len(expected)} outputs, got {len(actual)}"
    for position, (ours, theirs) in enumerate(zip(actual, expected)):
        first = ours[0] if isinstance(ours, list) and ours else ours
        dtype = first.dtype.name if isinstance(first, np.ndarray) else "float32"
        rtol = _TOLERANCES.get(dtype, 0.0) * slack
        if fault := mismatch(ours, theirs, max(rtol, least), max(rtol / 10, least)):
            return f"output {position}: {fault}"
    return None


def _refusal(result):
    """What an invalid case must end in: an error raised on purpose, which names the node."""
    if not isinstance(result, Exception):
        return "wrong", "invalid inputs gave an answer"
    is_deliberate = isinstance(result, OrtcoreError) and not isinstance(result, RuntimeException)
    # A strict session's message names the node too, whatever made the provider give up.
    is_deliberate &= STRICT_ENTRY not in str(result)
    return ("agreed" if is_deliberate and NODE_NAME in str(result) else "error"), one_line(result)


def _with_shapes(model, outputs):
    """Also ask for the tensors' shapes, which the loader answers from its own inference."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    shapes = []
    for port, value in zip(model.graph.output, outputs):
        if isinstance(value, np.ndarray) and value.dtype.name in (*_TOLERANCES, "int64", "bool"):
            name = f"{port.name}_shape"
            probed.graph.node.append(onnx.helper.make_node("Shape", [port.name], [name]))
            probed.graph.output.add(name=name)
            shapes.append(np.array(value.shape, np.int64))
    return probed, shapes


def _against_oracles(case, model, feed, oracles):
    ours = attempt(run_model, model, feed, [NUMPY], strict=True)
    if case.invalid:
        return _refusal(ours)
    if isinstance(ours, Exception):
        return "error", one_line(ours)
    probed, shapes = _with_shapes(model, ours)
    inferred = attempt(run_model, probed, feed, [NUMPY], strict=True)
    if isinstance(inferred, Exception):
        return "error", f"with Shape nodes: {one_line(inferred)}"
    if fault := mismatch(inferred[len(ours) :], shapes):
        return "wrong", f"inferred shape: {fault}"
    answers = {
        name: attempt(ORACLES[name], model, feed) for name in oracles if name not in case.distrusted
    }
    faults = {
        name: attempt(difference, ours, theirs, case.slack)
        for name, theirs in answers.items()
        if not isinstance(theirs, Exception)
    }
    detail = "; ".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
    if not faults:
        return "unchecked", "; ".join(f"{n}: {one_line(e):.150}" for n, e in answers.items())
    return ("wrong" if all(faults.values()) else "disputed" if detail else "agreed"), detail


def _against_numpy(case, model, feed, providers, strict, tolerance):
    ours = attempt(run_model, model, feed, providers, strict=strict)
    if is_refusal(ours):
        return "declined", one_line(ours)
    expected = attempt(run_model, model, feed, [NUMPY], strict=True)
    if case.invalid:
        return _refusal(ours)
    if isinstance(expected, Exception):
        return "error", f"on NumPy: {one_line(expected)}"
    if isinstance(ours, Exception):
        return "error", one_line(ours)
    fault = difference(ours, expected, case.slack, tolerance)
    return ("wrong", fault) if fault else ("agreed", "")


def judge(op_type, seed, providers=None, *, strict=True, tolerance=0.0, oracles=tuple(ORACLES)):
    """Compare `providers` with NumPy, or with no providers NumPy with the oracles."""
    case, model, feed = generate(op_type, seed)
    for array in feed.values():
        array.flags.writeable = False
    if providers:
        found = _against_numpy(case, model, feed, providers, strict, tolerance)
    else:
        found = _against_oracles(case, model, feed, oracles)
    return Verdict(op_type, seed, *found)
