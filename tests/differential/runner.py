"""Judging many cases in a worker process, so that a crash or a hang is only a result."""

import itertools
import multiprocessing

from tests.differential.judge import ORACLES, Verdict, judge

_SECONDS_PER_CASE = 120


def _serve(connection, setup):
    if setup:
        setup()
    while request := connection.recv():
        op_type, seed, options = request
        try:
            connection.send(judge(op_type, seed, **options))
        except Exception as error:
            connection.send(Verdict(op_type, seed, "error", f"in the generator: {error!r}"))


class Runner:
    """A context manager. `options` are `judge`'s; they and `setup` must pickle."""

    def __init__(self, providers=None, *, setup=None, **options):
        self._options = {"providers": providers, **options}
        self._setup = setup
        self._worker = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, op_types, seeds):
        """Yield a verdict for each operator and seed."""
        for op_type, seed in itertools.product(op_types, seeds):
            yield self._judge(op_type, seed)

    def _judge(self, op_type, seed):
        # An oracle's crash is no fault of ours, so try again with each one alone, then none.
        subsets = [tuple(ORACLES), *[(name,) for name in reversed(ORACLES)], ()]
        for oracles in subsets[:1] if self._options["providers"] else subsets:
            if verdict := self._ask((op_type, seed, {**self._options, "oracles": oracles})):
                return verdict
        return Verdict(op_type, seed, "crashed", "the process died or hung")

    def _ask(self, request):
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._worker = context.Process(target=_serve, args=(theirs, self._setup))
            self._worker.start()
            theirs.close()
        try:
            self._connection.send(request)
            if self._connection.poll(_SECONDS_PER_CASE):
                return self._connection.recv()
        except (EOFError, OSError):
            pass
        self._stop()
        return None

    def _stop(self):
        if self._worker:
            self._worker.kill()
            self._worker.join()
            self._connection.close()
            self._worker = None
