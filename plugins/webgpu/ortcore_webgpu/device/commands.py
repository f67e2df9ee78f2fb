"""Encoding and submitting work. WebGPU cannot replay commands, so each run encodes its own."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array
from ortcore_webgpu.device.gpu import Gpu
from ortcore_webgpu.device.pool import Block

# A pipeline, a bind group, and the numbers of groups along two axes.
Command: TypeAlias = tuple[Any, Any, int, int]


def whole_words(size: int) -> int:
    """Copies move whole words."""
    return -(-size // 4) * 4


def write(gpu: Gpu, block: Block, array: Array) -> None:
    """Queue a copy from the host, which happens before the next submission's commands."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
    whole = data.size // 4 * 4
    if whole:
        gpu.device.queue.write_buffer(block.handle, 0, data[:whole])
    if whole < data.size:
        gpu.device.queue.write_buffer(block.handle, whole, data[whole:].tobytes().ljust(4, b"\0"))


class Submission:
    """Commands that run in order. The blocks that they name must stay leased until `submit`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._encoder = gpu.device.create_command_encoder()

    def clear(self, block: Block) -> None:
        self._encoder.clear_buffer(block.handle)

    def copy(self, source: Block, start: int, target: Block, at: int, size: int) -> None:
        if size:
            size = whole_words(size)
            self._encoder.copy_buffer_to_buffer(source.handle, start, target.handle, at, size)

    def dispatch(self, commands: Iterable[Command]) -> None:
        # wgpu's own methods take five times as long as the library's functions. An error in these
        # is raised by `finish`, like any other of the pass.
        from wgpu.backends.wgpu_native import ffi, lib

        compute = self._encoder.begin_compute_pass()
        raw, no_offsets = compute._internal, ffi.NULL
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, group, across, down in commands:
            set_pipeline(raw, pipeline._internal)
            set_group(raw, 0, group._internal, 0, no_offsets)
            dispatch(raw, across, down, 1)
        compute.end()

    def submit(self, wanted: Sequence[tuple[Block, int]] = ()) -> list[Array]:
        """Returns the first so many bytes of each wanted block, which it waits for.

        Together, with 8 more for each, they must fit in a buffer.
        """
        gpu, starts, total = self._gpu, [], 0
        for _, size in wanted:
            starts.append(total)
            total += -(-size // 8) * 8
        staging = gpu.staging.lease(total) if total else None
        for (block, size), start in zip(wanted, starts):
            if staging:
                self.copy(block, 0, staging.block, start, size)
        # This validates the commands, and finds a lost device. An error in `submit` would be fatal.
        commands = self._encoder.finish()
        gpu.device.queue.submit([commands])
        if staging is None:
            return [np.empty(0, np.uint8) for _ in wanted]
        handle = staging.block.handle
        try:
            # The plain mode would submit an empty command buffer first.
            handle.map_async("READ_NOSYNC", 0, total).sync_wait()
            data = np.frombuffer(handle.read_mapped(0, total, copy=False), np.uint8)
            results = [
                data[start : start + size].copy() for (_, size), start in zip(wanted, starts)
            ]
            del data
            handle.unmap()
        except BaseException as error:
            # A buffer that is mapped, or about to be, would make a later submission fatal.
            gpu.staging.destroy(staging.block)
            if isinstance(error, RuntimeError):
                raise gpu.lost(str(error)) from None
            raise
        return results


def wait(gpu: Gpu) -> None:
    """For all that has been queued."""
    any_block = gpu.storage.lease(4)
    Submission(gpu).submit([(any_block.block, 4)])
