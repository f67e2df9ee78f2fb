"""The arrays that a call writes: new ones, the caller's buffers, or a cache with room to grow."""

import weakref
from collections.abc import Sequence

import numpy as np

from ortcore.plugin import Array, RunContext
from ortcore_native.runtime import memory
from ortcore_native.runtime.image import Image, OutputSlot

# A carried cache gets this much more than it needs, so that growing it costs a constant per row.
_GROWTH, _LEAST_SPARE = 1.5, 64


class Outputs:
    def __init__(self, image: Image, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._caches = [s for group in image.outputs.values() for s in group if s.continues]
        # The arrays with room behind carried outputs, by the output's position and their own id.
        self._rooms = weakref.WeakValueDictionary[tuple[int, int], Array]()
        self.new = [memory.output_maker() for _ in outputs]

    def _is_carried(self, slot: OutputSlot, run: RunContext) -> bool:
        if slot.continues is None:
            return False
        return run.carried.get(self._outputs[slot.position]) == self._inputs[slot.continues.input]

    def with_rooms(
        self, inputs: Sequence[Array], run: RunContext, registers: memoryview
    ) -> tuple[Array, ...]:
        """The inputs, with the whole array in place of each view that an earlier call returned."""
        arrays = list(inputs)
        for slot in self._caches:
            assert slot.continues
            position, axis, _, spare = slot.continues
            past = inputs[position]
            room = self._rooms.get((slot.position, id(past.base)))
            if room is not None and self._is_carried(slot, run):
                arrays[position], registers[spare] = room, room.shape[axis] - past.shape[axis]
        return tuple(arrays)

    def forget_rooms(self, registers: memoryview) -> None:
        for slot in self._caches:
            assert slot.continues
            registers[slot.continues.spare] = 0

    def place(
        self,
        group: Sequence[OutputSlot],
        inputs: Sequence[Array],
        run: RunContext,
        registers: memoryview,
    ) -> tuple[list[Array], list[Array], bool]:
        """The arrays to write, those to return, and whether an input will be overwritten.

        `inputs` come from `with_rooms`.
        """
        shapes = [tuple(registers[slot.shape]) for slot in group]
        buffers = self._usable_buffers(group, shapes, inputs, run) if run.buffers else {}
        written, returned = [], []
        for slot, shape in zip(group, shapes):
            if slot.position in buffers:
                array = result = buffers[slot.position]
            elif slot.continues and self._is_carried(slot, run):
                array = self._room(slot, shape, inputs[slot.continues.input], registers)
                result = array[
                    (slice(None),) * slot.continues.axis + (slice(shape[slot.continues.axis]),)
                ]
            else:
                array = result = self.new[slot.position](shape, slot.dtype)
            written.append(array)
            returned.append(result)
        return written, returned, not {*map(id, buffers.values())}.isdisjoint(map(id, inputs))

    def _usable_buffers(
        self,
        group: Sequence[OutputSlot],
        shapes: Sequence[tuple[int, ...]],
        inputs: Sequence[Array],
        run: RunContext,
    ) -> dict[int, Array]:
        fed, usable, fitting = set(map(id, inputs)), {}, 0
        for slot, shape in zip(group, shapes):
            buffer = run.buffers.get(self._outputs[slot.position])
            if buffer is None or buffer.shape != shape or buffer.dtype is not slot.dtype:
                continue
            fitting += 1
            if id(buffer) not in fed or any(inputs[at] is buffer for at in slot.overwrites):
                usable[slot.position] = buffer
        return usable if fitting == len(run.buffers) else {}

    def _room(
        self, slot: OutputSlot, shape: tuple[int, ...], past: Array, registers: memoryview
    ) -> Array:
        assert slot.continues
        axis = slot.continues.axis
        if (
            self._rooms.get((slot.position, id(past))) is past
            and registers[slot.continues.appends]
            and past.shape[axis] >= shape[axis]
            and past.shape[:axis] + past.shape[axis + 1 :] == shape[:axis] + shape[axis + 1 :]
        ):
            return past
        length = int(shape[axis] * _GROWTH) + _LEAST_SPARE
        room = np.empty((*shape[:axis], length, *shape[axis + 1 :]), slot.dtype)
        self._rooms[slot.position, id(room)] = room
        return room
