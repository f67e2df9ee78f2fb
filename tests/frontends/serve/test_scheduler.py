"""The queue, on real sessions. Requests that are submitted together meet in it."""

import asyncio

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from ortcore_serve.errors import RequestError, TooLarge, Unavailable
from ortcore_serve.models.runner import Runner
from ortcore_serve.models.scheduler import Scheduler
from ortcore_serve.options import ServerOptions
from ortcore_serve.statistics import Statistics
from tests.frontends.serve.helpers import store

TABLE = np.arange(10, dtype=np.float32)
NUMPY = ["NumPyExecutionProvider"]


@pytest.fixture
def lookup(tmp_path):
    nodes = [make_node("Gather", ["table", "ids"], ["y"]), make_node("Transpose", ["y"], ["t"])]
    inputs = dict.fromkeys(("ids", "mask"), (np.int64, ["n", "length"]))
    return store(tmp_path, "m", 1, make_model(nodes, inputs, ["y", "t", "table"], {"table": TABLE}))


def feed(ids, mask=None):
    return {"ids": np.int64(ids), "mask": np.int64(ids if mask is None else mask)}


def together(path, feeds, *, cancelled=(), timeout=0, **options):
    """Each feed's outcome, and how many calls had each number of rows."""
    options = ServerOptions(models=[], **{"providers": NUMPY, "inexact_batching": True, **options})
    statistics = Statistics()

    async def main():
        scheduler = Scheduler(Runner(path, options), statistics, options)
        tasks = [asyncio.create_task(scheduler.submit(each, 8, timeout)) for each in feeds]
        await asyncio.sleep(0)
        for position in cancelled:
            tasks[position].cancel()
        await scheduler.drain()
        return await asyncio.gather(*tasks, return_exceptions=True)

    outcomes = asyncio.run(main())
    sizes = statistics.to_dict()["batch_stats"]
    return outcomes, {size["batch_size"]: size["compute_infer"]["count"] for size in sizes}


def assert_own(outcome, given):
    expected = TABLE[given["ids"]]
    for name, array in {"y": expected, "t": expected.T, "table": TABLE}.items():
        np.testing.assert_array_equal(outcome[name], array, strict=True)


def test_requests_of_one_shape_share_a_call_up_to_the_limit(lookup):
    feeds = [feed([[1, 2]]), feed([[3]]), feed([[4, 5], [6, 7]]), feed([[8, 9]] * 2), feed([[0]])]
    outcomes, calls = together(lookup, feeds, max_batch_size=4)
    assert calls == {3: 1, 2: 2}
    for pair in zip(outcomes, feeds):
        assert_own(*pair)


def test_requests_that_the_proof_does_not_cover_run_alone(lookup):
    odd = [feed([[1]], [[1], [2]]), feed([[1], [2]], [[1]]), feed([[1]], [[1, 2]]), feed([[]])] * 2
    outcomes, calls = together(lookup, odd)
    assert calls == {1: len(odd)}
    for pair in zip(outcomes, odd):
        assert_own(*pair)


def test_a_bad_request_fails_alone(lookup):
    feeds = [feed([[1]]), feed([[99]]), feed([[2]])]
    (first, bad, last), _ = together(lookup, feeds)
    assert type(bad) is RequestError and "99" in str(bad)
    assert_own(first, feeds[0])
    assert_own(last, feeds[2])


def test_a_large_request_runs_in_parts_and_ends_early_if_its_outputs_are_too_large(lookup):
    ids = np.arange(900_000).reshape(-1, 3) % 10
    small, large = feed(ids[:20_000]), feed(ids)
    (answer, refusal), _ = together(lookup, [small, large], providers=[], max_request_mib=1)
    assert_own(answer, small)
    assert type(refusal) is TooLarge


def test_cancelled_and_expired_requests_are_not_computed(lookup):
    assert together(lookup, [feed([[1]])] * 3, cancelled=[0, 2])[1] == {1: 1}
    (outcome,), calls = together(lookup, [feed([[1]])], timeout=1)
    assert type(outcome) is Unavailable and not calls


def test_by_default_only_providers_with_the_same_bits_in_any_batch_get_batches(lookup):
    feeds = [feed([[1]])] * 3
    assert together(lookup, feeds, inexact_batching=False)[1] == {1: 3}
    assert together(lookup, feeds, inexact_batching=False, providers=[])[1] == {3: 1}
