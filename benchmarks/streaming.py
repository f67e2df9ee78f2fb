"""Tiny calls: Silero VAD chunk by chunk, and one node beside OpenVINO's own fastest call."""

import argparse
import contextlib
import statistics
from pathlib import Path

import numpy as np

from benchmarks import turns
from benchmarks.turns import ONNXRUNTIME, ORTCORE

_SECONDS_A_TURN = 0.2


def _open(state, runtime, path, threads):
    state["session"] = turns.open_runtime(runtime, path, threads=threads)
    state["feed"] = {
        "input": np.random.default_rng(0).uniform(-0.1, 0.1, (1, 576)).astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }
    _stream(state)
    turns.settle(state["session"])


def _stream(state):
    session, feed = state["session"], state["feed"]

    def step():
        _, feed["state"] = session.run(None, feed)

    return turns.time_calls(step, _SECONDS_A_TURN)


def silero(path, threads):
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(turns.process()) for name in (ORTCORE, ONNXRUNTIME)}
        for name, call in calls.items():
            call(_open, name, path, threads)
        seconds = turns.take_turns(calls, _stream)
    each = ", ".join(f"{name} {1e6 * seconds[name]:.0f} us" for name in calls)
    ratio = seconds[ONNXRUNTIME] / seconds[ORTCORE]
    print(f"Silero VAD, {threads or 'default'} threads: {each}, ratio {ratio:.2f}")


def one_node():
    from onnx.helper import make_node

    import ortcore
    from ortcore.testing import make_model
    from ortcore_openvino import sdk

    feed = {"x": np.ones((1, 8), np.float32)}
    model = make_model([make_node("Relu", ["x"], ["y"])], feed).SerializeToString()
    session = ortcore.InferenceSession(model)
    compiled = sdk.core().compile_model(sdk.core().read_model(model), "CPU")
    request = compiled.create_infer_request()
    buffer, result = request.get_input_tensor().data, request.get_output_tensor().data

    def bare():
        buffer[...] = feed["x"]
        request.infer(share_outputs=True)
        return result.copy()

    calls = {"ortcore": lambda: session.run(None, feed), "OpenVINO with bound buffers": bare}
    times = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            times[name] += turns.time_calls(call, _SECONDS_A_TURN / 4)
    print(
        "One node:", ", ".join(f"{n} {1e6 * statistics.median(t):.1f} us" for n, t in times.items())
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("model", type=Path, help="data/silero_vad.onnx of the silero-vad package")
    path = parser.parse_args().model
    print(turns.machine())
    for threads in (0, 1):
        silero(path, threads)
    one_node()


if __name__ == "__main__":
    main()
