"""Four real models wholly on WebGPU: their dispatches, the host's time, and the time of a call.

The peer is ONNX Runtime's provider of the same name, from `pip install onnxruntime-ep-webgpu`, on
the same driver. On a software adapter the times of calls say nothing of a GPU.
"""

import argparse
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from benchmarks import models
from benchmarks.gpu import peers
from benchmarks.gpu.chat_model import SMOLLM2, chat_model, feed_for
from ortcore.testing import open_session
from ortcore_cli.tools.error import relative_error
from ortcore_webgpu.device.adapters import adapter_name, adapters
from ortcore_webgpu.device.commands import Submission

WEBGPU = "WebGpuExecutionProvider"
WORKLOADS = {
    "minilm": models.Workload("MiniLM 1x32", "minilm", 1, 32),
    "resnet50": models.Workload("ResNet-50, 1", "resnet50"),
    "distilgpt2": models.Workload("DistilGPT2 1x16", "distilgpt2", 1, 16),
}
_PROMPT = 8
# By then a call finds its plan and its bind groups. A decoder needs longer to find its plan.
_WARM_CALLS, _WARM_TOKENS = 2, 5


def peer_options():
    """None if the peer is not installed."""
    try:
        return peers.webgpu_options(allow_software_adapter=True)
    except ImportError:
        return None


class HostState:
    """`stateful` for ONNX Runtime's sessions, with the cache on the host."""

    def __init__(self, session, carry):
        self._session, self._carry, self._kept = session, carry, {}

    def run(self, _, feed):
        logits, *caches = self._session.run(["logits", *self._carry], self._kept | feed)
        self._kept = dict(zip(self._carry.values(), caches))
        return [logits]


def timed(runner, feed):
    """The outputs, the call's seconds, and those that the calling thread worked."""
    start, worked = time.perf_counter(), time.thread_time()
    outputs = runner.run(None, feed)
    return outputs, time.perf_counter() - start, time.thread_time() - worked


def measure(label, ours, peer, reference, feeds, warm):
    """The two take turns. Gives a row of the table."""
    seconds, host, peer_seconds, errors, dispatches = [], [], [], [], []
    dispatch = Submission.dispatch

    def counted(submission, commands):
        dispatches[-1] += len(commands)
        dispatch(submission, commands)

    for feed in feeds:
        dispatches.append(0)
        with mock.patch.object(Submission, "dispatch", counted):
            outputs, elapsed, worked = timed(ours, feed)
        seconds.append(elapsed)
        host.append(worked)
        peer_seconds.append(timed(peer, feed)[1] if peer else np.nan)
        errors.append(relative_error(outputs, reference.run(None, feed)))
    own, others, on_host = (
        statistics.median(x[warm:]) * 1e3 for x in (seconds, peer_seconds, host)
    )
    cells = f"{max(errors):.0e}", dispatches[-1], f"{on_host:.1f} ms", f"{own:,.0f} ms"
    return f"| {label} | {' | '.join(map(str, cells))} | {others:,.0f} ms | {others / own:.2f} |"


def sessions(model, providers, options):
    """Ours, with no fallback; the peer, if there is one; and the reference."""
    ours = open_session(model, providers, strict=True)
    assert len(ours.explain().partitions) == 1
    peer = options and onnxruntime.InferenceSession(model, options)
    return ours, peer, onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def run_workload(workload, providers, options, calls):
    opened = sessions(models.path(workload.model), providers, options)
    return measure(workload.label, *opened, [workload.feed()] * (_WARM_CALLS + calls), _WARM_CALLS)


def run_decoder(model, providers, options, calls):
    # With an accuracy_level of 4, ONNX Runtime would round the activations to 8 bits.
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    ours, peer, reference = sessions(model.SerializeToString(), providers, options)
    tokens, carry = list(range(100, 100 + _PROMPT + _WARM_TOKENS + calls)), SMOLLM2.carry
    feeds = [feed_for(tokens[:_PROMPT], 0) | SMOLLM2.empty_cache(np.float32)]
    feeds += [feed_for(tokens[: seen + 1], seen) for seen in range(_PROMPT, len(tokens))]
    states = ours.stateful(carry), peer and HostState(peer, carry), HostState(reference, carry)
    return measure("SmolLM2 4-bit, a token", *states, feeds, 1 + _WARM_TOKENS)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.webgpu", description=__doc__)
    names = [*WORKLOADS, "smollm2"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--smollm2", type=Path, help="its 4-bit file; by default, seeded weights")
    parser.add_argument("--calls", type=int, default=3, help="how many are timed")
    parser.add_argument("--feature-level", choices=["device", "baseline"], default="device")
    given, options = parser.parse_args(), peer_options()
    providers = [(WEBGPU, {"allow_software_adapter": True, "feature_level": given.feature_level})]
    print("| Model | Error | Dispatches | Host time | A call | ONNX Runtime | Its time over ours |")
    print("|---" * 7 + "|")
    for name in given.only:
        if name in WORKLOADS:
            print(run_workload(WORKLOADS[name], providers, options, given.calls), flush=True)
        else:
            model = onnx.load(given.smollm2) if given.smollm2 else chat_model(SMOLLM2)
            print(run_decoder(model, providers, options, given.calls), flush=True)
    print(f"\nOn {adapter_name(adapters()[0])}. The error is against ONNX Runtime on the CPU.")


if __name__ == "__main__":
    main()
