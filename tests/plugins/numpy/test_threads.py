"""The BLAS thread count that kernels run under, and that the program gets back."""

import os

import numpy as np
import pytest
import threadpoolctl
from onnx.helper import make_node

import ortcore
from ortcore.errors import InvalidArgument
from ortcore.plugin import KernelProvider, KernelRegistry
from ortcore.testing import make_model
from ortcore_numpy.provider import NumPyProvider
from ortcore_numpy.threads import BlasThreads

BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")
PROGRAMS_OWN = 3

pytestmark = pytest.mark.skipif(
    not BLAS.lib_controllers or os.cpu_count() < 2, reason="needs two cores and a threaded BLAS"
)


def blas_count():
    return BLAS.info()[0]["num_threads"]


@pytest.fixture(autouse=True)
def programs_own_count():
    with BLAS.limit(limits=PROGRAMS_OWN):
        yield
        assert blas_count() == PROGRAMS_OWN


class Probe(NumPyProvider):
    """Its Abs gives the count in force."""

    name = "Probe"
    kernels = KernelRegistry({"": 21})
    kernels.register("Abs")(lambda x: np.full_like(x, blas_count()))


class Neighbour(KernelProvider):
    name = "Neighbour"
    kernels = KernelRegistry({"": 21})
    kernels.register("Neg")(lambda x: -x)


class Accelerator(Neighbour):
    device = "NPU"


def count_in_run(providers, threads):
    x = np.zeros(1, np.float32)
    nodes = [make_node("Neg", ["x"], ["t"])] * (len(providers) > 1)
    nodes.append(make_node("Abs", ["t" if nodes else "x"], ["y"]))
    options = ortcore.SessionOptions()
    options.intra_op_num_threads = threads
    model = make_model(nodes, {"x": x}).SerializeToString()
    return ortcore.InferenceSession(model, options, providers).run(None, {"x": x})[0].item()


@pytest.mark.parametrize(
    ("providers", "threads", "expected"),
    [
        ([Probe], 0, PROGRAMS_OWN),
        ([Probe], 1, 1),
        ([Probe], 2, 2),
        ([Neighbour, Probe], 0, 1),
        ([Accelerator, Probe], 2, 2),
        ([Neighbour, (Probe, {"num_of_threads": "2"})], 0, 2),
    ],
)
def test_count_during_a_run(providers, threads, expected):
    assert count_in_run(providers, threads) == expected


def test_a_negative_count_is_refused():
    with pytest.raises(InvalidArgument, match="num_of_threads"):
        count_in_run([(Probe, {"num_of_threads": -1})], 0)


def test_overlapping_calls_may_end_in_any_order():
    threads = BlasThreads()
    first, second = threads.limited_to(1), threads.limited_to(2)
    first.__enter__()
    second.__enter__()
    assert blas_count() == 1
    first.__exit__(None, None, None)
    assert blas_count() == 2
    second.__exit__(None, None, None)


def test_a_failed_call_restores_the_count():
    with pytest.raises(ZeroDivisionError), BlasThreads().limited_to(1):
        raise ZeroDivisionError
