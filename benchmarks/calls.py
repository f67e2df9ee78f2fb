"""The cost of a call itself: a provider that does nothing, beside ONNX Runtime on Relu nodes."""

import statistics
import timeit

import numpy as np
import onnxruntime
from onnx.helper import make_node

import ortcore
from benchmarks.turns import machine
from ortcore.plugin import Claim, Executable, Provider
from ortcore.testing import make_model


class Unfilled(Executable):
    def __call__(self, inputs, run):
        return [np.empty(4, np.float32) for _ in inputs]


class Idle(Provider):
    name = "IdleExecutionProvider"

    def claim(self, graph, free, context):
        return map(Claim, free)

    def compile(self, part, context):
        return Unfilled()


def microseconds(count):
    feed = {f"x{n}": np.ones(4, np.float32) for n in range(count)}
    nodes = [make_node("Relu", [name], [f"y{n}"]) for n, name in enumerate(feed)]
    outputs = {node.output[0]: (np.float32, [4]) for node in nodes}
    model = make_model(nodes, feed, outputs, opset=21).SerializeToString()
    sessions = onnxruntime.InferenceSession(model), ortcore.InferenceSession(model, None, [Idle])
    calls = 4000 // count
    turns = [
        [timeit.timeit(lambda s=s: s.run(None, feed), number=calls) for s in sessions]
        for _ in range(25)
    ]
    return [1e6 * statistics.median(times) / calls for times in zip(*turns)]


def main():
    onnxruntime.disable_telemetry_events()
    print(machine())
    for count in (1, 60, 240):
        peer, ours = microseconds(count)
        print(
            f"{count:3} inputs and outputs: {ours:6.1f} us, ONNX Runtime {peer:6.1f} us, "
            f"ratio {ours / peer:.2f}"
        )


if __name__ == "__main__":
    main()
