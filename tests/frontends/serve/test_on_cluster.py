"""A model that is cut across two Ray nodes, which then die and are replaced."""

import signal

import numpy as np
import pytest

pytest.importorskip("ray", reason="the `cluster` extra is not installed")

from ortcore.cluster import LocalCluster
from tests.frontends.cluster.helpers import LAYER_BYTES, NUMPY, WIDTH, mlp, node_settings, rows
from tests.frontends.serve.helpers import as_json, eventually, serving, store


def test_the_server_outlives_a_node_and_is_ready_only_while_the_model_fits(tmp_path):
    model, reference = mlp([WIDTH] * 5)
    store(tmp_path / "repository", "m", 1, model)
    settings = node_settings(budget=2.5 * LAYER_BYTES)

    def assert_answers():
        status, body = server.ask("/v2/models/m/infer", as_json({"x": rows(3)}))
        assert status == 200, body
        np.testing.assert_allclose(
            body["outputs"][0]["data"], reference(rows(3)).ravel(), atol=1e-5
        )

    with LocalCluster() as cluster:
        cluster.add_node("head", cpus=0, env=settings)
        nodes = [cluster.add_node(cpus=1, env=settings) for _ in range(2)]
        flags = "--address", cluster.address, "--providers", NUMPY
        with serving(tmp_path, tmp_path / "repository", *flags) as server:
            assert_answers()
            nodes[0].kill()
            eventually(lambda: server.ask("/v2/health/ready")[0] == 400)
            assert server.ask("/v2/health/live")[0] == 200
            assert server.ask("/v2/models/m/infer", as_json({"x": rows(1)}))[0] == 503
            cluster.add_node(cpus=1, env=settings)
            eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
            assert_answers()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(120) == 0
