"""Exporting and judging cases in other processes, so that a crash or a hang is only a verdict."""

from tests import worker
from tests.zoo import store
from tests.zoo.case import Verdict
from tests.zoo.judge import judge


class Runner:
    """A context manager. The process under test loads neither PyTorch nor ONNX Runtime."""

    def __init__(self, root, providers):
        self._root, self._providers = root, providers
        self._exporter, self._subject = Worker(), Worker()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._exporter.stop()
        self._subject.stop()

    def run(self, case):
        if case.excluded:
            return Verdict("excluded", case.excluded)
        return self.export(case) or self._subject.call(
            judge, self._root / case.name, self._providers
        )

    def export(self, case):
        """Export the case unless it is kept. Returns a verdict only if that fails."""
        folder = self._root / case.name
        if store.is_current(case, folder):
            return None
        if missing := store.missing_libraries(case):
            return Verdict("unexported", f"needs {missing[0]}: run `python dev.py zoo`")
        failure = self._exporter.call(store.export, case, folder)
        return failure and Verdict("unexported", failure.detail)


class Worker(worker.Worker):
    seconds_per_call = 300

    def call(self, function, *arguments):
        """The function's result, or a verdict that says why there is none."""
        try:
            return super().call(_result_or_error, function, *arguments)
        except worker.Died as death:
            return Verdict("crashed", str(death))


def _result_or_error(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        # PyTorch's exporter wraps the real error in a page of advice.
        cause = error.__cause__ or error
        return Verdict("error", f"{type(cause).__name__}: {cause}")
