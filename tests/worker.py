"""Calling functions in another process, so that a crash or a hang is only a result."""

import multiprocessing


class Died(Exception):
    """The process crashed or hung. The next call starts another."""


def _serve(connection, setup):
    if setup:
        setup()
    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))


class Worker:
    """A context manager. `setup`, which each new process calls first, must pickle."""

    seconds_per_call = 120

    def __init__(self, setup=None):
        self._setup = setup
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def call(self, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._setup))
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(self.seconds_per_call):
                return self._connection.recv()
            how = f"the process hung for {self.seconds_per_call} s"
        except (EOFError, OSError):
            self._process.join(5)
            how = f"the process ended with status {self._process.exitcode}"
        self.stop()
        raise Died(how)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
