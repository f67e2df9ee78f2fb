"""Run by test_namespaces.py inside a network namespace of its own, which has no way out.

Two nodes get further namespaces, joined to this one by a bridge, and see no files of the driver's.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx.helper import make_node

from ortcore.cluster import InferenceSession, LocalCluster, run_job
from ortcore.testing import make_model
from tests.frontends.cluster.helpers import (
    NUMPY,
    hosts_of,
    layers,
    mlp,
    node_settings,
    read_table,
    rows,
)

HEAD = "10.77.0.1"
WIDE = 512


def ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


def add_machine(number, hidden, stack):
    """The command that enters a new machine, which lasts as long as a process's input is open."""
    script = 'mount -t tmpfs none "$0" && echo ready && cat'
    holder = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-c", script, hidden],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    stack.enter_context(holder).stdout.readline()
    enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", f"--wd={Path.cwd()}"]
    ip(f"link add link{number} type veth peer name eth0 netns {holder.pid}")
    ip(f"link set link{number} master bridge0 up")
    for command in (
        f"address add 10.77.0.{number}/24 dev eth0",
        "link set eth0 up",
        "link set lo up",
    ):
        ip(command, enter)
    ip(f"route add default via {HEAD}", enter)
    return enter


def main(folder, stack):
    ip("link set lo up")
    ip("link add bridge0 type bridge")
    ip(f"address add {HEAD}/24 dev bridge0")
    ip("link set bridge0 up")
    nodes, weights, reference = layers("x", "h", [WIDE] * 5)
    nodes.append(make_node("ReduceSum", ["h", "axes"], ["y"], keepdims=0))
    model = make_model(nodes, {"x": (np.float32, ["n", WIDE])}, None, {**weights, "axes": [1]})
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=True)

    cluster = stack.enter_context(LocalCluster())
    settings = node_settings(budget="2.2MB") | {"RAY_health_check_timeout_ms": "3000"}
    cluster.add_node("head", cpus=0, ip=HEAD, env=settings)
    numbers = {}
    for number in (2, 3, 4):
        enter = add_machine(number, folder, stack)
        node = cluster.add_node(cpus=1, ip=f"10.77.0.{number}", env=settings, wrapper=enter)
        numbers[node.id] = number

    whole, _ = mlp([WIDE] * 3)
    before = psutil.net_io_counters(pernic=True)["bridge0"].bytes_sent
    with InferenceSession(whole, [NUMPY], cluster.address) as session:
        sent = psutil.net_io_counters(pernic=True)["bridge0"].bytes_sent - before
        print(f"The driver's machine sent {sent} bytes for three copies of {whole.ByteSize()}")
        assert len(hosts_of(session)) == 3 and sent < 1.5 * whole.ByteSize()

    x = rows(512, WIDE)
    expected = reference(x).sum(axis=1)
    with InferenceSession(path, [NUMPY], cluster.address) as session:
        # What the driver's namespace receives arrives on the bridge; what it forwards does not.
        before = psutil.net_io_counters(pernic=True)["bridge0"].bytes_recv
        for (y,) in session.map([{"x": x}] * 20):
            np.testing.assert_allclose(y, expected, atol=1e-4)
        received = psutil.net_io_counters(pernic=True)["bridge0"].bytes_recv - before
        (hop,) = session.explain().transfers
        print(f"{20 * hop.bytes} bytes crossed between stages; the driver's machine got {received}")
        assert received < 20 * hop.bytes / 4

        for at, (y,) in enumerate(session.map([{"x": x}] * 12)):
            np.testing.assert_allclose(y, expected, atol=1e-4)
            if at == 2:
                ip(f"link set link{numbers[hop.target_host]} down")
        assert at == 11 and hosts_of(session) == numbers.keys() - {hop.target_host}

        np.save(folder / "in.npy", x)
        summary = run_job(
            path, folder / "in.npy", folder / "out", providers=[NUMPY], progress=False
        )
        assert [node.relayed for node in summary.nodes] == [True, True]
    np.testing.assert_allclose(read_table(folder / "out")["y"].to_numpy(), expected, atol=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as resources:
        main(Path(scratch), resources)
