"""Forks a process that has used a provider, in each way that could hang.

python -m tests.faults.forking PROVIDER
"""

import functools
import os
import queue
import signal
import sys
import threading
import types
import warnings

from numpy.testing import assert_array_equal

import ortcore
from tests.core.api.support import NUMPY, matmul, whole
from tests.core.fakes import FixedShapes

WEIGHT, X = whole(256, 256), whole(64, 256, seed=1)


def check(session):
    assert_array_equal(session.run(None, {"x": X})[0], X @ WEIGHT)


def check_async(session):
    results = queue.Queue()
    session.run_async(None, {"x": X}, lambda outputs, *_: results.put(outputs), None)
    assert_array_equal(results.get()[0], X @ WEIGHT)


def in_child(action, label=""):
    """The child ends as a program does, with its destructors and exit handlers."""
    if (pid := os.fork()) == 0:
        signal.alarm(60)  # A hang kills the child.
        action()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0, label
    print(label, flush=True)


def open_strictly(provider):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        check(ortcore.InferenceSession(matmul(WEIGHT), options, [provider]))
    except ortcore.EPFail as error:
        assert "fork" in str(error)


def fork_during_a_compilation():
    """The compiling thread holds its partition's lock and a property's, and is not in the child."""
    entered, release, parent = threading.Event(), threading.Event(), os.getpid()

    class Slow(FixedShapes):
        fork_safe = True

        @functools.cached_property
        def compiler(self):
            if os.getpid() == parent:
                entered.set()
                release.wait()
            return super().compile

        def compile(self, part, context):
            return self.compiler(part, context)

    plugin = sys.modules["ortcore_slow"] = types.ModuleType("ortcore_slow")
    plugin.Slow = Slow
    session = ortcore.InferenceSession(matmul(WEIGHT), providers=[Slow, NUMPY])
    thread = threading.Thread(target=check, args=[session])
    thread.start()
    entered.wait()
    in_child(lambda: check(session), "busy")
    release.set()
    thread.join()


def main(provider):
    warnings.simplefilter("ignore")
    session = ortcore.InferenceSession(matmul(WEIGHT), providers=[provider])
    check(session)
    in_child(lambda: check(session), "inherited")
    in_child(lambda: check(ortcore.InferenceSession(matmul(WEIGHT), None, [provider])), "new")
    check_async(session)
    in_child(lambda: check_async(session), "async")
    in_child(lambda: open_strictly(provider), "strict")
    fork_during_a_compilation()
    in_child(lambda: in_child(lambda: check(session)), "grandchild")
    check(session)
    print("parent")


if __name__ == "__main__":
    main(sys.argv[1])
