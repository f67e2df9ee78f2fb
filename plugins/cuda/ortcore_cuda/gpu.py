"""What one session owns on a GPU: its memory, arena, weights and library handles."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ortcore.plugin import Array, EPFail, Fail, Value
from ortcore_cuda.card import kernel_cache
from ortcore_cuda.kernels import Source
from ortcore_cuda.memory import CudaMemory
from ortcore_cuda.native.cublaslt import MAX_WORKSPACE, CublasLt
from ortcore_cuda.native.cudnn import Cudnn
from ortcore_cuda.options import CudaOptions

_LARGE_WORKSPACE = 2**30


class SessionGpu:
    """Calls queue their work while holding `lock`.

    All of it goes to one stream, so one arena serves every partition, shape and thread.
    """

    def __init__(self, options: CudaOptions) -> None:
        self.options = options
        limit = options.gpu_mem_limit
        try:
            self.memory = CudaMemory(options.device_id, limit, options.user_compute_stream)
        except RuntimeError as error:
            raise EPFail(f"GPU {options.device_id} did not start: {error}") from None
        self.cupy, self.card = self.memory.cupy, self.memory.card
        # The libraries load here, so that a missing one is reported when the session opens.
        self.compiler = self.card.compiler
        self.cublas = CublasLt(min(MAX_WORKSPACE, limit // 8))
        self.cudnn = None
        if options.enable_cudnn:
            workspace = _LARGE_WORKSPACE if options.cudnn_conv_use_max_workspace else MAX_WORKSPACE
            search = options.cudnn_conv_algo_search
            self.cudnn = Cudnn(search, min(workspace, limit // 8), self.memory)
        self.lock = threading.Lock()
        self._cache = kernel_cache(options.kernel_cache_dir)
        self._weights: dict[Hashable, tuple[Value, Sequence[Array]]] = {}
        self._arena: Any = None
        self._arena_size = 0

    @functools.cached_property
    def capture_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def function(self, source: Source) -> Any:
        return self.card.function(source, self._cache)

    def weight(self, *arrays: Array, arrange: Callable[..., Array] | None = None) -> Value:
        """A constant, or `arrange(*arrays)`, uploaded once for all partitions and shapes."""
        key = arrange, *((a.ctypes.data, a.shape, a.strides, a.dtype) for a in arrays)
        if key not in self._weights:
            array = arrange(*arrays) if arrange else arrays[0]
            # The arrays are kept so that no other can come to have their addresses.
            self._weights[key] = self.memory.upload(array), arrays
        return self._weights[key][0]

    def has_arena(self, size: int) -> bool:
        return size <= self._arena_size

    def arena(self, size: int) -> int:
        """The address of at least `size` bytes. It moves when it grows."""
        if not self.has_arena(size):
            self._arena, self._arena_size = None, 0
            self.memory.release_unused()
            if self.options.arena_extend_strategy == "kNextPowerOfTwo":
                # Under a memory limit, rounding up must leave room for weights and outputs.
                roomy = 1 << (size - 1).bit_length()
                with contextlib.suppress(Fail):
                    if roomy <= self.memory.limit // 4:
                        self._arena, size = self.memory.allocate(roomy), roomy
            if self._arena is None:
                self._arena = self.memory.allocate(size)
            self._arena_size = size
        return 0 if self._arena is None else int(self._arena.ptr)

    def close(self) -> None:
        # A GPU that has failed has nothing left to give back.
        with contextlib.suppress(EPFail), self.memory.active():
            self.memory.stream.synchronize()
            self._weights.clear()
            self._arena, self._arena_size = None, 0
            self.cublas.close()
            if self.cudnn:
                self.cudnn.close()
            self.memory.release_unused()
