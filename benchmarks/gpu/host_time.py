"""The host's time for a token on CUDA's stand-in, whose launches here do nothing.

`python -m benchmarks.gpu.host_time [MODEL]` needs no GPU. The model is SmolLM2-135M as an exporter
wrote it, or by default its architecture with seeded weights.
"""

import argparse
import statistics
import time
from unittest import mock

import numpy as np

from benchmarks.gpu.chat_model import SMOLLM2, chat_model, feed_for
from ortcore.testing import open_session
from ortcore_cuda.native.cublaslt import CublasLt
from ortcore_cuda.planning.plan import Plan
from tests.plugins.cuda import double, shim
from tests.plugins.cuda.double import cuda

_PROMPT, _TOKENS = 20, 300


def _nothing(*arguments):
    pass


def decode(model):
    """The milliseconds that each token took."""
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": True})]
    session = open_session(model, providers, strict=True)
    has_positions = any(arg.name == "position_ids" for arg in session.get_inputs())

    def feed(seen, total):
        positions = {"position_ids": np.arange(seen, total)[None]} if has_positions else {}
        return feed_for([1] * total, seen) | positions

    times = []
    with session.stateful(SMOLLM2.carry) as state:
        state.run(None, feed(0, _PROMPT) | SMOLLM2.empty_cache(np.float32))
        for seen in range(_PROMPT, _PROMPT + _TOKENS):
            given, start = feed(seen, seen + 1), time.perf_counter()
            state.run(None, given)
            times.append(1000 * (time.perf_counter() - start))
    return times


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.host_time", description=__doc__)
    parser.add_argument("model", nargs="?")
    model = parser.parse_args().model or chat_model(SMOLLM2)
    with (
        double.installed(),
        mock.patch.object(shim, "load", _nothing),
        mock.patch.object(cuda.Function, "__call__", _nothing),
        mock.patch.object(cuda.Graph, "launch", _nothing),
        mock.patch.object(cuda.runtime, "memcpyAsync", _nothing),
        mock.patch.object(CublasLt, "bind", lambda *given: _nothing),
        mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as planned,
    ):
        times = decode(model)
    launches = len(planned.call_args.args[0]._launches)
    print(f"A prompt and {_TOKENS} tokens: {planned.call_count} plans, {launches} launches a token")
    print(f"A token: {statistics.median(times):.2f} ms, and {max(times):.0f} ms with a new plan")


if __name__ == "__main__":
    main()
