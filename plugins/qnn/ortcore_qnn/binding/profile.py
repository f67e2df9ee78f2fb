"""The library's own measurements of an execution."""

from collections.abc import Iterator, Mapping
from ctypes import POINTER, byref, c_uint32, c_uint64
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ortcore_qnn.binding import structs
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import Library

LEVELS = {"basic": 1, "detailed": 2}
_UNITS = {1: "microseconds", 2: "bytes", 3: "cycles", 4: "count"}


class Event(NamedTuple):
    name: str
    value: int
    unit: str
    # 0 for the whole graph, more for its parts.
    depth: int


def execute_profiled(
    graph: Graph, feeds: Mapping[str, NDArray[Any]], level: str
) -> tuple[dict[str, NDArray[Any]], list[Event]]:
    backend = graph.context.backend
    with backend.exclusive() as library:
        profile = library.create("profileCreate", backend.handle, LEVELS[level])
        try:
            results = graph.execute(feeds, profile)
            return results, list(_events(library, "profileGetEvents", profile, 0))
        finally:
            library.call("profileFree", profile)


def _events(library: Library, function: str, parent: Any, depth: int) -> Iterator[Event]:
    ids, count = POINTER(c_uint64)(), c_uint32()
    library.call(function, parent, byref(ids), byref(count))
    for event_id in ids[: count.value]:
        event = structs.ProfileEvent()
        library.call("profileGetEventData", event_id, byref(event))
        name = (event.name or b"").decode(errors="replace")
        yield Event(name, event.value, _UNITS.get(event.unit, ""), depth)
        yield from _events(library, "profileGetSubEvents", event_id, depth + 1)
