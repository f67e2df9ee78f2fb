"""What only real links show: where tensors travel, and what a cut cable does."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_cluster_across_network_namespaces():
    isolated = ["unshare", "--net", "--mount"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("it needs util-linux and iproute2")
    trial = [*isolated, "ip", "link", "add", "type", "veth"]
    if subprocess.run(trial).returncode:
        pytest.skip("making network namespaces needs root")
    command = [*isolated, sys.executable, "-m", "tests.frontends.cluster.namespaces"]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], timeout=550).returncode == 0
