"""Operators that misbehave on cue. They reach the workers by value, as a user's own would."""

import os
import time
from pathlib import Path

from ortcore import SessionOptions, custom_op

# What tanh layers give only for an enormous input.
FATAL = 1


def options_with(*functions):
    options = SessionOptions()
    options.register_custom_op(*functions)
    return options


def wait_for(path):
    deadline = time.monotonic() + 120
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            raise ValueError(f"{path} never appeared")
        time.sleep(0.01)


def gate(folder, free_calls=0):
    """Passes its input on. After `free_calls` in a process it waits for the file `open`.

    Each call leaves a file named for its process.
    """
    calls = []

    @custom_op("test")
    def Gate(x):
        calls.append(None)
        Path(folder, f"call-{os.getpid()}-{len(calls)}").touch()
        if len(calls) > free_calls:
            wait_for(Path(folder, "open"))
        return x

    return Gate


def calls_by_process(folder):
    found = {}
    for path in Path(folder).glob("call-*"):
        _, pid, number = path.name.split("-")
        found[int(pid)] = max(found.get(int(pid), 0), int(number))
    return found


def meeting(folder):
    @custom_op("test")
    def Meet(x, *, me, other):
        """Returns only if the other node runs at the same time."""
        Path(folder, me).touch()
        wait_for(Path(folder, other))
        return x

    return Meet


@custom_op("test")
def Crash(x):
    if (abs(x[:, 0]) == FATAL).any():
        os._exit(1)
    return x


def passing(factor=1):
    @custom_op("test")
    def Pass(x):
        return x * factor

    return Pass
