"""A dispatch as a kernel describes it, and the shader and the parameters that follow from that."""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ortcore.plugin import Buffer, Launch, View, greatest
from ortcore_webgpu.shaders.source import Features, Shader
from ortcore_webgpu.shaders.storage import Binding

# The standard's guarantees, and the size of a group unless a shader gives its own.
MAX_BINDINGS = 8
MAX_GROUPS_ACROSS = 65535
THREADS = 256


def groups_for(items: int, each: int = THREADS) -> int:
    return -(-items // each)


@dataclass(frozen=True)
class Dispatch:
    """A parameter is an integer, a float, a tuple of up to four integers, or a list of those."""

    files: tuple[str, ...]
    groups: int
    reads: Mapping[str, View | None]
    writes: Mapping[str, View | None]
    parameters: Mapping[str, Any]
    # WGSL that the host has generated, and constants. Each new value is another pipeline.
    definitions: tuple[str, ...] = ()
    constants: Mapping[str, bool | int | tuple[int, ...]] = field(default_factory=dict)
    can_fault: bool = False
    is_atomic: bool = False
    # It gives each element of `out` to `emit`, so a chain that reads those can be part of it.
    emits: bool = False
    # The files that it would have at other sizes. Their pipeline is built at once too.
    other_files: tuple[str, ...] = ()
    # The `Elementwise` that it is, if it is one.
    elementwise: Any = None

    @property
    def views(self) -> dict[str, View]:
        """The tensors that are there, in the order of their bindings."""
        return {name: view for name, view in {**self.reads, **self.writes}.items() if view}

    def launch(self, optional: Sequence[View] = ()) -> Launch:
        reads = [view for view in self.reads.values() if view]
        writes = [v for v in self.writes.values() if v and not any(v is o for o in optional)]
        return Launch(self, reads, writes, optional)


class Window(NamedTuple):
    """The bytes of its buffer that a view's binding covers, and where the view starts in them."""

    start: int
    size: int
    first_element: int


def window_of(view: View, max_binding: int) -> Window:
    """All of the buffer if a binding holds that, and otherwise what the view reaches."""
    if view.buffer.size <= max_binding:
        return Window(0, max(-(-greatest(view.buffer.size) // 4) * 4, 8), view.offset)
    reaches = [int(max(size - 1, 0) * stride) for size, stride in zip(view.shape, view.strides)]
    offset, itemsize = int(view.offset), view.dtype.itemsize
    lowest = (offset + sum(reach for reach in reaches if reach < 0)) * itemsize
    end = (offset + sum(reach for reach in reaches if reach > 0) + 1) * itemsize
    start = lowest // Buffer.ALIGNMENT * Buffer.ALIGNMENT
    return Window(start, -(-(end - start) // 4) * 4, offset - start // itemsize)


def grid_of(groups: int) -> tuple[int, int]:
    if groups <= MAX_GROUPS_ACROSS:
        return groups, 1
    down = -(-groups // MAX_GROUPS_ACROSS)
    return -(-groups // down), down


def shader_and_words(
    dispatch: Dispatch, windows: Mapping[str, Window], features: Features
) -> tuple[Shader, list[Any]]:
    """The words are its parameters, as signed integers or as sizes that vary."""
    given = {
        **dispatch.parameters,
        **{f"{name}_start": window.first_element for name, window in windows.items()},
        "groups": dispatch.groups,
        "groups_across": grid_of(dispatch.groups)[0],
    }
    fields: list[tuple[str, str]] = []
    words: list[Any] = []
    # Vectors come first, so that nothing needs padding.
    for name, value in given.items():
        if type(value) is tuple:
            fields.append((name, "vec4<i32>"))
            words += (*value, 0, 0, 0, 0)[:4]
        elif type(value) is list:
            fields.append((name, f"array<vec4<i32>, {len(value)}>"))
            words += [word for vector in value for word in (*vector, 0, 0, 0, 0)[:4]]
    for name, value in given.items():
        if not isinstance(value, tuple | list):
            is_float = isinstance(value, float)
            fields.append((name, "f32" if is_float else "i32"))
            words.append(struct.unpack("i", struct.pack("f", value))[0] if is_float else value)
    tensors = [
        Binding(name, view.dtype if view else None, is_written, is_written and dispatch.is_atomic)
        for is_written, views in ((False, dispatch.reads), (True, dispatch.writes))
        for name, view in views.items()
    ]
    definitions = *dispatch.definitions, *[_constant(*item) for item in dispatch.constants.items()]
    shader = Shader(
        dispatch.files,
        features,
        tuple(tensors),
        (*fields, ("zero", "u32")),
        definitions,
        dispatch.can_fault,
    )
    return shader, [*words, 0]


@functools.lru_cache(maxsize=1024, typed=True)
def _constant(name: str, value: bool | int | tuple[int, ...]) -> str:
    if isinstance(value, tuple):
        return f"const {name} = vec{len(value)}<i32>{value};"
    return f"const {name} = {str(value).lower()};"
