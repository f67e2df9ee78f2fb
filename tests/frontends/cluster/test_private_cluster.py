"""`ortcore job` as a process, with the Ray that it starts for itself."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from ortcore import errors
from ortcore.cluster import InferenceSession
from tests.frontends.cluster.helpers import eventually, is_running, mlp, read_table, rows

ROWS = 6000
# A shell starts its background jobs with Ctrl-C ignored, and these tests may be one.
PROGRAM = """
import signal, sys, ortcore_cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(ortcore_cli.main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_a_job_that_is_killed_and_interrupted_ends_with_each_row_once(tmp_path):
    (model, reference), x, out, home = (
        mlp([8, 4]),
        rows(ROWS, 8),
        tmp_path / "out",
        tmp_path / "home",
    )
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=x, id=np.arange(ROWS))
    home.mkdir()
    arguments = ["job", "model.onnx", "--input", "in.npz", "--output", "out", "--batch-size", "4"]
    command = [sys.executable, "-c", PROGRAM, *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    environment.update(HOME=str(home), ORTCORE_PLUGINS="numpy")

    def run(ending):
        """The exit status and what it printed. It must leave no process or file behind."""
        before = len(list(out.glob("part-*")))
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with psutil.Popen(command, cwd=tmp_path, env=environment, **streams) as driver:
            try:
                eventually(lambda: len(list(out.glob("part-*"))) > before or driver.poll(), 300)
                driver.suspend()
                family = driver.children(recursive=True)
                scratch = Path(driver.children()[0].environ()["HOME"])
                assert (scratch / "ray_bootstrap_config.yaml").exists()
                assert all(map(is_loopback, addresses([driver, *family])))
                if ending:
                    driver.send_signal(ending)
                driver.resume()
                printed, _ = driver.communicate(timeout=300)
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    driver.kill()
        assert ending == signal.SIGKILL or not any(map(is_running, family))
        eventually(lambda: not scratch.exists() and not any(map(is_running, family)))
        assert "Traceback" not in printed
        return driver.returncode, printed

    assert run(signal.SIGKILL)[0] == -signal.SIGKILL
    assert run(signal.SIGINT)[0] == 130
    assert 0 < read_table(out).num_rows < ROWS
    status, printed = run(None)
    assert status == 0 and "were done by an earlier run" in printed and "busy (s)" in printed
    table = read_table(out)
    assert table["id"].to_pylist() == list(range(ROWS))
    np.testing.assert_allclose(table["y"].to_pylist(), reference(x), atol=1e-6)
    assert not (home / ".ray").exists()


def addresses(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for link in process.net_connections():
                yield from (end.ip for end in (link.laddr, link.raddr) if end)


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_an_address_where_nothing_listens_fails_at_once(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(errors.Fail, match="No Ray cluster answers at"):
            InferenceSession(mlp([2, 2])[0], address=f"127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(errors.Fail, match="No Ray cluster answers at"):
            InferenceSession(mlp([2, 2])[0])
    with pytest.raises(errors.InvalidArgument, match="HOST:PORT"):
        InferenceSession(mlp([2, 2])[0], address="ray://127.0.0.1:1")
