"""The units of a plan, with the tensors that they touch."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ortcore.kit.views import Buffer, View


class Launch(NamedTuple):
    """`work` is the device's own description of what to run."""

    work: Any
    reads: Sequence[View]
    writes: Sequence[View]
    # Outputs that are only written if something reads them.
    optional_writes: Sequence[View] = ()


def needed_launches(launches: Sequence[Launch], outputs: Collection[Buffer]) -> list[Launch]:
    """The launches that lead to an output, with each optional write either kept or dropped."""
    needed, kept = set(outputs), []
    for launch in reversed(launches):
        writes = [
            *launch.writes,
            *(view for view in launch.optional_writes if view.buffer in needed),
        ]
        if any(view.buffer in needed for view in writes):
            # A launch may also rely on what was in a buffer that it writes.
            needed.update(view.buffer for view in (*launch.reads, *launch.writes))
            kept.append(Launch(launch.work, launch.reads, writes))
    return kept[::-1]


def buffer_users(launches: Sequence[Launch]) -> dict[Buffer, list[int]]:
    """The positions of the launches that touch each buffer, constants aside.

    The first and the last are the buffer's lifetime in an arena.
    """
    users: dict[Buffer, list[int]] = {}
    for at, launch in enumerate(launches):
        for view in (*launch.reads, *launch.writes):
            if view.buffer.array is None:
                users.setdefault(view.buffer, []).append(at)
    return users
