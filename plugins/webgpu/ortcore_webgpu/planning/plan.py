"""A finished trace with its pipelines and bind groups, ready to be encoded for each call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import (
    Buffer,
    Launch,
    Output,
    Value,
    View,
    needed_launches,
    output_views,
    present,
    varies,
)
from ortcore_webgpu.device.commands import Command, Submission, write
from ortcore_webgpu.device.gpu import Gpu
from ortcore_webgpu.device.pool import Block, Lease
from ortcore_webgpu.planning.arenas import lay_out
from ortcore_webgpu.planning.dispatches import (
    Dispatch,
    Window,
    grid_of,
    shader_and_words,
    window_of,
)
from ortcore_webgpu.planning.epilogues import fuse_epilogues
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.source import Shader

_WORDS_ALIGNMENT = Buffer.ALIGNMENT // 4
# A dispatch that touches an input or an output keeps bind groups for so many sets of blocks.
_MAX_BIND_GROUPS = 4


class _Call:
    """A dispatch. Each range is a position among the plan's blocks, a first byte and a size."""

    def __init__(
        self, gpu: Gpu, shader: Shader, ranges: Sequence[tuple[int, int, int]], groups: int
    ) -> None:
        self._device, self._pipeline = gpu.device, gpu.pipeline(shader)
        self.ranges, self.grid = ranges, grid_of(groups)
        self._groups: dict[tuple[int, ...], Any] = {}

    def command(self, blocks: Sequence[Block]) -> Command:
        key = tuple([blocks[at].serial for at, _, _ in self.ranges])
        if key not in self._groups:
            if len(self._groups) >= _MAX_BIND_GROUPS:
                del self._groups[next(iter(self._groups))]
            self._groups[key] = self._bind_group(blocks)
        return self._pipeline.handle, self._groups[key], *map(present, self.grid)

    def _bind_group(self, blocks: Sequence[Block]) -> Any:
        entries = []
        for slot, (at, start, size) in enumerate(self.ranges):
            # An array may be shorter than at the plan's greatest length.
            size = min(size, blocks[at].size - start)
            resource = {"buffer": blocks[at].handle, "offset": start, "size": size}
            entries.append({"binding": slot, "resource": resource})
        return self._device.create_bind_group(layout=self._pipeline.layout, entries=entries)


class Plan:
    """Reads its inputs where they are, and writes each output straight into its array.

    Its blocks are the arenas, the arrays of the inputs and outputs, and then those that it leases
    itself: the parameters, the fault flag and the constants.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[View | None], outputs: Sequence[Output]
    ) -> None:
        self.outputs, self._workspace, gpu = outputs, trace.workspace, trace.workspace.gpu
        results = {at: view.buffer for at, view in output_views(outputs).items()}
        launches = needed_launches(trace.launches, results.values())
        launches = fuse_epilogues(launches, set(results.values()))
        self.can_fault = any(launch.work.can_fault for launch in launches)

        # By their positions among the inputs and then the outputs.
        arrays = {view.buffer: at for at, view in enumerate(inputs) if view}
        arrays |= {buffer: len(inputs) + at for at, buffer in results.items()}
        self._arrays = list(arrays.values())
        self._arena_sizes, self._places = lay_out(launches, arrays, gpu.max_buffer)
        self._places |= {b: (len(self._arena_sizes) + at, 0) for at, b in enumerate(arrays)}
        self._first_lease = len(self._arena_sizes) + len(arrays)
        self._leases: dict[Lease, int] = {}

        words: list[Any] = []
        self._calls = [self._call(launch, words) for launch in launches]
        self._words = np.array([*map(present, words)], np.int32)
        self._parameters = gpu.uniforms.lease(self._words.nbytes)
        write(gpu, self._parameters.block, self._words)
        self._sizes = _varying(words)
        self._resized = {at for at, call in enumerate(self._calls) if any(map(varies, call.grid))}
        self._own_blocks = [*(lease.block for lease in self._leases), self._parameters.block]
        self._users: dict[int, list[int]] = {}
        for at, call in enumerate(self._calls):
            for block, _, _ in call.ranges:
                self._users.setdefault(block, []).append(at)
        self._serials = [0] * self._first_lease
        self._stale = set(range(len(self._calls)))
        self._commands: list[Any] = [None] * len(self._calls)

    def _call(self, launch: Launch, words: list[Any]) -> _Call:
        """Adds the dispatch's parameters to `words`."""
        dispatch: Dispatch = launch.work
        workspace, gpu = self._workspace, self._workspace.gpu
        if len(launch.writes) < len(dispatch.writes):
            kept = {view.buffer for view in launch.writes}
            writes = {n: v if v and v.buffer in kept else None for n, v in dispatch.writes.items()}
            dispatch = replace(dispatch, writes=writes)
        views = dispatch.views
        windows = {name: window_of(view, workspace.max_binding) for name, view in views.items()}
        shader, own = shader_and_words(dispatch, windows, gpu.features)
        if dispatch.other_files:
            gpu.pipeline(shader._replace(files=dispatch.other_files))
        own += [0] * (-len(own) % _WORDS_ALIGNMENT)
        ranges = [(-1, 4 * len(words), 4 * len(own))]
        ranges += [self._range(view.buffer, windows[name]) for name, view in views.items()]
        if dispatch.can_fault:
            ranges.append((self._position(workspace.fault()), 0, 4))
        words += own
        return _Call(gpu, shader, ranges, dispatch.groups)

    def _range(self, buffer: Buffer, window: Window) -> tuple[int, int, int]:
        if buffer.array is None:
            position, offset = self._places[buffer]
            return position, offset + window.start, window.size
        lease, start = self._workspace.locate(buffer.array, window.start, window.size)
        return self._position(lease), start, window.size

    def _position(self, lease: Lease) -> int:
        return self._leases.setdefault(lease, self._first_lease + len(self._leases))

    def encode(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Submission:
        workspace, values = self._workspace, [*inputs, *outputs]
        blocks = [workspace.arena(at, size).block for at, size in enumerate(self._arena_sizes)]
        blocks += [values[at].lease.block for at in self._arrays]
        # Stale calls are noted first, so that an interruption leaves none bound to an old block.
        for at, block in enumerate(blocks):
            if block.serial != self._serials[at]:
                self._stale.update(self._users.get(at, ()))
                self._serials[at] = block.serial
        blocks += self._own_blocks
        for at in self._stale | self._resized:
            self._commands[at] = self._calls[at].command(blocks)
        self._stale.clear()
        if self._sizes:
            for size, positions in self._sizes:
                self._words[positions] = present(size)
            write(workspace.gpu, self._parameters.block, self._words)
        submission = Submission(workspace.gpu)
        if self.can_fault:
            submission.clear(workspace.fault().block)
        submission.dispatch(self._commands)
        return submission


def _varying(words: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each size that depends on the length, with its positions among the words."""
    found: dict[int, list[int]] = {}
    for at, word in enumerate(words):
        if type(word) is not int and varies(word):
            found.setdefault(id(word), []).append(at)
    return [(words[positions[0]], np.array(positions)) for positions in found.values()]
