"""Judging many cases in a worker process, so that a crash or a hang is only a result."""

import itertools

from tests.differential.judge import ORACLES, Verdict, judge
from tests.worker import Died, Worker


def _verdict(op_type, seed, options):
    try:
        return judge(op_type, seed, **options)
    except Exception as error:
        return Verdict(op_type, seed, "error", f"in the generator: {error!r}")


class Runner:
    """A context manager. `options` are `judge`'s; they and `setup` must pickle."""

    def __init__(self, providers=None, *, setup=None, **options):
        self._options = {"providers": providers, **options}
        self._worker = Worker(setup)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._worker.stop()

    def run(self, op_types, seeds):
        """Yield a verdict for each operator and seed."""
        for op_type, seed in itertools.product(op_types, seeds):
            yield self._judge(op_type, seed)

    def _judge(self, op_type, seed):
        # An oracle's crash is no fault of ours, so try again with each one alone, then none.
        subsets = [tuple(ORACLES), *[(name,) for name in reversed(ORACLES)], ()]
        for oracles in subsets[:1] if self._options["providers"] else subsets:
            options = {**self._options, "oracles": oracles}
            try:
                return self._worker.call(_verdict, op_type, seed, options)
            except Died as death:
                how = str(death)
        return Verdict(op_type, seed, "crashed", how)
