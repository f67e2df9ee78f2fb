"""Small models with float64 references, and clusters."""

import contextlib
import itertools
import json
import time

import numpy as np
import psutil
import pyarrow.dataset
import ray
from onnx.helper import make_node

from ortcore.cluster import LocalCluster
from ortcore.testing import make_model
from ortcore_cluster.connection import connected

NUMPY = "NumPyExecutionProvider"
WIDTH = 64
LAYER_BYTES = WIDTH * WIDTH * 4


def layers(source, name, widths):
    """Nodes and weights for tanh layers from `source` to `name`, and the same in float64."""
    rng = np.random.default_rng(list(name.encode()))
    nodes, weights = [], {}
    for at, shape in enumerate(itertools.pairwise(widths)):
        weight, product = f"{name}.w{at}", f"{name}.p{at}"
        result = name if at == len(widths) - 2 else f"{name}.{at}"
        weights[weight] = (rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)
        nodes += [
            make_node("MatMul", [source, weight], [product], product),
            make_node("Tanh", [product], [result], result),
        ]
        source = result

    def reference(x):
        for matrix in weights.values():
            x = np.tanh(np.asarray(x, np.float64) @ matrix)
        return x

    return nodes, weights, reference


def mlp(widths, last=None):
    """With `last`, that operator of the domain "test" follows the layers."""
    nodes, weights, reference = layers("x", "h" if last else "y", widths)
    nodes += [make_node(last, ["h"], ["y"], last, domain="test")] if last else []
    ports = {"x": (np.float32, ["n", widths[0]])}, {"y": (np.float32, ["n", widths[-1]])}
    return make_model(nodes, *ports, weights), reference


def rows(count, width=WIDTH, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


TABLE = np.random.default_rng(1).standard_normal((50, 4), np.float32)


def lookup_model(batch="n"):
    """`vectors` is TABLE[ids] * scale, and `total` is the sum of each row of that."""
    nodes = [
        make_node("Gather", ["table", "ids"], ["found"], "lookup"),
        make_node("Unsqueeze", ["scale", "axes"], ["factor"]),
        make_node("Mul", ["found", "factor"], ["vectors"]),
        make_node("ReduceSum", ["vectors", "axes"], ["total"], keepdims=0),
    ]
    inputs = {"ids": (np.int64, [batch, "length"]), "scale": (np.float32, [batch])}
    outputs = {"vectors": (np.float32, [batch, "length", 4]), "total": (np.float32, [batch])}
    return make_model(nodes, inputs, outputs, {"table": TABLE, "axes": [1, 2]})


def records(count, lengths=(3, 5, 1)):
    return [
        {"id": i, "ids": [(i + k) % 50 for k in range(lengths[i % len(lengths)])], "scale": i % 7}
        for i in range(count)
    ]


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def read_table(folder):
    return pyarrow.dataset.dataset(folder).to_table()


def assert_answers(found, given):
    """Each record's row is there once, in order, with the right values."""
    assert [row["id"] for row in found] == [record["id"] for record in given]
    for row, record in zip(found, given):
        expected = TABLE[record["ids"]].astype(np.float64) * record["scale"]
        assert row["error"] is None
        np.testing.assert_allclose(row["vectors"], expected, rtol=1e-6)
        np.testing.assert_allclose(row["total"], expected.sum(), rtol=1e-5, atol=1e-5)


def node_settings(plugins="numpy", budget=None):
    """A killed node is declared dead in 3 s instead of 15. A slow one still has its 10 s."""
    return {
        "ORTCORE_PLUGINS": plugins,
        "ORTCORE_WEIGHT_BUDGET": str(budget or ""),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
    }


@contextlib.contextmanager
def running(**nodes):
    """A connected cluster. Each node is given by the arguments of `add_node`; the first is head."""
    with LocalCluster() as cluster:
        cluster.named = {name: cluster.add_node(name, **given) for name, given in nodes.items()}
        with connected(cluster.address):
            yield cluster


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def live_actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]


def assert_all_released():
    assert not live_actors()
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def hosts_of(session):
    return {part["host"] for part in session.explain().to_dict()["partitions"]}
