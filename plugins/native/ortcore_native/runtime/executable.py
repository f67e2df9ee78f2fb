"""Calling an assembled program."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, Declined, Executable, Fail, OwnedOutputs, RunContext, Span, Value
from ortcore_native.runtime.image import Image, Site
from ortcore_native.runtime.layout import Header
from ortcore_native.runtime.memory import Workspace
from ortcore_native.runtime.outputs import Outputs

# Some tens of milliseconds.
_WORK_BETWEEN_PAUSES = 2**29
_FIRST_INSTRUCTION = 1
_RESUME_AT, _PAUSES = int(Header.RESUME_AT), int(Header.WORK_BETWEEN_PAUSES)
_THREADS = int(Header.THREADS)
_ONE_THREAD_ENTRY = "native.calling_thread_only"
_DRIVER = ctypes.c_int64, ctypes.c_void_p, ctypes.py_object


class NativeExecutable(Executable):
    """
    Args:
        link: gives a kernel's address.
        header: the addresses and settings that the driver needs, which is itself at `driver`.
        names: of the partition's inputs, and of its outputs.
    """

    # What it was made from, for the cache.
    compiled: object = None

    def __init__(
        self,
        image: Image,
        link: Callable[[Any], int],
        driver: int,
        header: Mapping[Header, int],
        names: tuple[Sequence[str], Sequence[str]],
        provider: str,
    ) -> None:
        self._image, self._provider = image, provider
        self._registers = image.registers.copy()
        for register, kernel in image.kernels.items():
            self._registers[register] = link(kernel)
        for register, array in image.constants.items():
            self._registers[register] = array.ctypes.data
        for register, dtype in image.dtypes.items():
            self._registers[register] = id(dtype)
        self._header = {
            **header,
            Header.CODE: image.code.ctypes.data,
            Header.WORK_BETWEEN_PAUSES: _WORK_BETWEEN_PAUSES,
        }
        self._drive = ctypes.CFUNCTYPE(*_DRIVER)(driver)
        # Sizes alone take less time than handing over the GIL could.
        self._start = (
            ctypes.PYFUNCTYPE(*_DRIVER)(driver) if image.starts_with_sizes else self._drive
        )
        self._outputs = Outputs(image, *names)
        self._count = len(names[1])
        self._idle: list[Workspace] = []

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            image = self._image
            workspace = Workspace(self._registers, self._header, image.slots, image.arguments)
        is_alone = run.config and run.config.get(_ONE_THREAD_ENTRY) == "1"
        if is_alone:
            workspace.registers[_THREADS] = 1
        try:
            if not run.carried:
                results = self._run(workspace, tuple(inputs), run)
                return results if run.buffers else OwnedOutputs(results)
            try:
                arrays = self._outputs.with_rooms(inputs, run, workspace.registers)
                return self._run(workspace, arrays, run)
            finally:
                self._outputs.forget_rooms(workspace.registers)
        finally:
            if is_alone:
                workspace.registers[_THREADS] = self._header[Header.THREADS]
            self._idle.append(workspace)

    def _run(self, workspace: Workspace, inputs: tuple[Array, ...], run: RunContext) -> list[Any]:
        registers, address, groups = workspace.registers, workspace.address, self._image.outputs
        drive = self._drive if run.observer is None else self._observed(registers, run)
        start = self._start if run.observer is None else drive
        registers[_RESUME_AT] = _FIRST_INSTRUCTION
        position = start(address, inputs)
        if position < 0 and -position not in self._image.sites:
            inputs = tuple(map(_plain, inputs, self._image.input_types))
            registers[_RESUME_AT] = _FIRST_INSTRUCTION
            position = start(address, inputs)
        results: list[Any] = [None] * self._count
        overwrites = False
        while position > 0:
            arrays: list[Array] = []
            try:
                if (group := groups.get(position)) is None:
                    run.stop_if_terminated()
                elif run.buffers or run.carried:
                    arrays, returned, overwritten = self._outputs.place(
                        group, inputs, run, registers
                    )
                    overwrites |= overwritten
                    for slot, result in zip(group, returned):
                        results[slot.position] = result
                else:
                    new = self._outputs.new
                    for place, dtype, shape, _, _ in group:
                        results[place] = array = new[place](registers[shape].tolist(), dtype)
                        arrays.append(array)
            except (ValueError, MemoryError):
                raise self._fault(position, overwrites) from None
            position = drive(address, tuple(arrays))
        if position:
            raise self._fault(-position, overwrites)
        return results

    def _observed(self, registers: memoryview, run: RunContext) -> Callable[[Any, Any], int]:
        """The driver, made to pause after each kernel and report its time."""

        def drive(address: Any, arrays: Any) -> int:
            registers[_PAUSES] = 0
            start = time.perf_counter_ns()
            position: int = self._drive(address, arrays)
            end = time.perf_counter_ns()
            registers[_PAUSES] = _WORK_BETWEEN_PAUSES
            if run.observer and position > 0 and position not in self._image.outputs:
                name, op_type, _ = self._image.sites[position]
                run.observer.record(Span("node", name, self._provider, start, end, op_type))
            return position

        return drive

    def _fault(self, position: int, has_overwritten: bool) -> Exception:
        unbound = Site("", "", "an input is not an array of the expected type and rank")
        name, op_type, reason = self._image.sites.get(position, unbound)
        message = f"{op_type} node {name!r}: {reason}" if op_type else reason
        # No other provider can take a call whose input is spoilt.
        return Fail(f"{message}.") if has_overwritten else Declined(message)

    def stored(self) -> object:
        return self.compiled

    def close(self) -> None:
        self._idle.clear()


def _plain(array: Array, dtype: np.dtype[Any]) -> Array:
    """As the driver reads arrays: contiguous, and with the very dtype object that it expects."""
    if (
        type(array) is np.ndarray
        and array.dtype is dtype
        and array.flags.c_contiguous
        and array.flags.aligned
    ):
        return array
    array = np.require(array, None, ["C", "A", "E"])
    return array.view(dtype) if array.dtype == dtype else array
