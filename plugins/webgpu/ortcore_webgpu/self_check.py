"""Trying what WGSL leaves to the device, and what no kernel can work around.

Kernels classify and compare floats by their bits. But they add and multiply with the device's own
instructions, through which WGSL does not promise that NaN and infinities pass.
"""

import functools

import numpy as np

from ortcore.plugin import EPFail
from ortcore_webgpu.device.gpu import Gpu
from ortcore_webgpu.device.workspace import Workspace
from ortcore_webgpu.planning.plan import Plan
from ortcore_webgpu.primitives import WebGpuTrace

# x, y and z of `x * y + z`. The last is a denormal float16.
_CASES = (
    (np.nan, 0, 1),
    (np.inf, 0, 1),
    (np.inf, -2, 1),
    (np.inf, 1, -np.inf),
    (1e30, 1e30, 1),
    (1, 1, np.nan),
    (3, 5, 2),
    (0, 0, 2**-24),
)


@functools.cache
def check_arithmetic(gpu: Gpu) -> None:
    """A device that fails only in its conversions of float16 goes without that feature."""
    if gpu.features.float16 and not _is_right(gpu):
        gpu.features = gpu.features._replace(float16=False)
    if not gpu.features.float16 and not _is_right(gpu):
        raise EPFail(
            f"{gpu.name} loses NaN or infinities in arithmetic, so it could answer wrongly"
        )


def _is_right(gpu: Gpu) -> bool:
    x, y, z = np.array(_CASES, np.float32).T
    workspace = Workspace(gpu)
    trace = WebGpuTrace(workspace, ())
    result = trace.copy(trace.apply("{1} * {2} + {0}", z.astype(np.float16), x, y))
    with gpu.active():
        plan, out = Plan(trace, [], [result]), workspace.memory.new_array(x.shape, result.dtype)
        (data,) = plan.encode([], [out]).submit([(out.lease.block, out.nbytes)])
    with np.errstate(all="ignore"):
        return np.array_equal(out.from_bytes(data), x * y + z, equal_nan=True)
