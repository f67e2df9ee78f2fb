"""One device: its limits, its pipelines, and its errors in plain words."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ortcore.plugin import Device, EPFail, Fail
from ortcore_webgpu.device.pool import Pool
from ortcore_webgpu.shaders.source import Features, Shader

FORKED = (
    "this process was forked after WebGPU had started, and a driver does not survive a fork. "
    "Start workers with multiprocessing's 'spawn' or 'forkserver' method."
)
# What the standard guarantees. No kernel needs more, except that larger buffers are welcome.
_BASELINE_LIMITS = {
    "max-buffer-size": 2**28,
    "max-storage-buffer-binding-size": 2**27,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 2**16,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 2**14,
    "max-compute-workgroups-per-dimension": 65535,
}
_FEATURES = "shader-f16", "shader-int64", "subgroup"


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Gpu:
    """Sessions share it, and with it their pipelines. Use it only while it is `active`."""

    def __init__(self, adapter: Any, number: int, name: str, *, is_baseline: bool) -> None:
        import wgpu

        self.place, self.name = Device("webgpu", number), f"GPU {number}, {name}"
        self.features = Features(*(not is_baseline and f in adapter.features for f in _FEATURES))
        wanted = [feature for feature, has in zip(_FEATURES, self.features) if has]
        try:
            self.device: Any = adapter.request_device_sync(
                required_features=wanted, required_limits=_BASELINE_LIMITS if is_baseline else {}
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise EPFail(f"{self.name} did not start: {_one_line(error)}") from None
        self.max_buffer: int = self.device.limits["max-buffer-size"]
        self.max_binding: int = self.device.limits["max-storage-buffer-binding-size"]
        usage = wgpu.BufferUsage
        written = usage.COPY_DST
        self.storage = Pool(self.device, written | usage.STORAGE | usage.COPY_SRC, self.max_buffer)
        self.uniforms = Pool(self.device, written | usage.UNIFORM, self.max_buffer)
        self.staging = Pool(self.device, written | usage.MAP_READ, self.max_buffer)
        # Why the device can no longer be used, once that is so.
        self.loss: str | None = None
        self._errors: Any = wgpu.GPUError, wgpu.GPUOutOfMemoryError
        self._pipelines: dict[Shader, Pipeline] = {}
        self._lock = threading.RLock()
        self._process = os.getpid()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise EPFail(f"{self.name} cannot be used: {FORKED}")
        any_error, out_of_memory = self._errors
        with self._lock:
            if self.loss:
                raise EPFail(self.loss)
            try:
                yield
            except (any_error, out_of_memory) as error:
                detail = _one_line(error)
                # EPFail would move the session to the CPU for good, though memory may be freed.
                if isinstance(error, out_of_memory) or "not enough memory" in detail.lower():
                    self.release_unused()
                    raise Fail(
                        f"{self.name} is out of memory. Use a smaller batch, or free its memory."
                    ) from None
                if "lost" in detail:
                    raise self.lost(detail) from None
                raise EPFail(f"{self.name} failed: {detail}") from None

    def lost(self, detail: str) -> EPFail:
        """Stop all use of the device: wgpu ends the process if work is submitted to a lost one."""
        self.loss = f"{self.name} was lost, as happens when its driver is reset: {detail}"
        return EPFail(self.loss)

    def release_unused(self) -> None:
        for pool in (self.storage, self.uniforms, self.staging):
            pool.trim(0)

    def pipeline(self, shader: Shader) -> Pipeline:
        if shader not in self._pipelines:
            self._pipelines[shader] = self._compiled(shader)
        return self._pipelines[shader]

    def _compiled(self, shader: Shader) -> Pipeline:
        kinds = ["storage" if written else "read-only-storage" for written in shader.bindings]
        layout = self.device.create_bind_group_layout(
            entries=[
                {"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for at, kind in enumerate(["uniform", *kinds])
            ]
        )
        module = self.device.create_shader_module(code=shader.text())
        handle = self.device.create_compute_pipeline(
            label=shader.files[-1],
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "entry"},
        )
        return Pipeline(handle, layout)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
