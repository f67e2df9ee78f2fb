"""Starts three unlike Ray nodes on this machine, and runs one model that needs them all.

Needs the `cluster` and `openvino` extras. Nothing is downloaded, and nothing leaves the machine.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ortcore
from ortcore.cluster import InferenceSession, LocalCluster

WIDTH, LAYERS = 512, 8


def make_model() -> bytes:
    """Eight layers of 1 MB each."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for n in range(LAYERS):
        matrix = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        weights.append(numpy_helper.from_array(matrix, f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"p{n}"]))
        nodes.append(helper.make_node("Tanh", [f"p{n}"], [f"x{n + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", WIDTH])
        for n in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "layers", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def main() -> None:
    model = make_model()
    feeds = [{"x0": np.full((4, WIDTH), n / 10, np.float32)} for n in range(10)]
    with LocalCluster() as cluster:
        for name, plugins, budget in [
            ("large", "openvino", "4.5MB"),
            ("small", "openvino", "2.5MB"),
            ("plain", "numpy", "2.5MB"),
        ]:
            env = {"ORTCORE_PLUGINS": plugins, "ORTCORE_WEIGHT_BUDGET": budget}
            cluster.add_node(name, cpus=1, env=env)
        with InferenceSession(model, ["OpenVINOExecutionProvider"], cluster.address) as session:
            results = list(session.map(feeds))
            print(session.explain())

    local = ortcore.InferenceSession(model)
    errors = [abs(y - local.run(None, feed)[0]).max() for (y,), feed in zip(results, feeds)]
    print(f"Largest difference from a local session: {max(errors):.1e}")


if __name__ == "__main__":
    main()
