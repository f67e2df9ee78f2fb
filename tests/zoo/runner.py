"""Exporting and judging cases in other processes, so that a crash or a hang is only a verdict."""

import multiprocessing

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
        folder = self._root / case.name
        if not store.is_current(case, folder):
            if missing := store.missing_libraries(case):
                return Verdict("unexported", f"needs {missing[0]}: run `python dev.py zoo`")
            if failure := self._exporter.call(store.export, case, folder):
                return Verdict("unexported", failure.detail)
        return self._subject.call(judge, folder, self._providers)


class Worker:
    """A process that starts at the first call, and again after it has died."""

    seconds_per_call = 300

    def __init__(self):
        self._process = None

    def call(self, function, *arguments):
        """The function's result, or a verdict that says why there is none."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(self.seconds_per_call):
                return self._connection.recv()
            self._process.kill()
            detail = f"no answer in {self.seconds_per_call} s"
        except (EOFError, OSError):
            self._process.join()
            detail = f"the process ended with status {self._process.exitcode}"
        self.stop()
        return Verdict("crashed", detail)

    def stop(self):
        if self._process:
            self._connection.close()
            self._process.join(timeout=10)
            self._process.kill()
            self._process = None


def _serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(*arguments))
        except Exception as error:
            # PyTorch's exporter wraps the real error in a page of advice.
            cause = error.__cause__ or error
            connection.send(Verdict("error", f"{type(cause).__name__}: {cause}"))
