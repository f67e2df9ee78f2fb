"""How a kernel reports bad data without the host waiting for it in the middle of a run."""

from typing import Any

import numpy as np

from ortcore_cuda.memory import CudaMemory


class FaultFlag:
    """A word of pinned host memory, which the GPU can write to and the host reads with no copy."""

    def __init__(self, memory: CudaMemory) -> None:
        self._memory = memory
        self._pinned: Any = None
        self._word = np.zeros(1, np.int32)
        # Whether a kernel that can set it has been queued since it was last taken.
        self.may_be_set = False

    def address(self) -> int:
        if self._pinned is None:
            self._pinned = self._memory.cupy.cuda.alloc_pinned_memory(self._word.nbytes)
            self._word = np.frombuffer(self._pinned, np.int32, 1)
            self._word[0] = 0
        return int(self._pinned.ptr)

    def take(self) -> bool:
        """Wait for the kernels that can set the flag, if there are any; then read and clear it."""
        if not self.may_be_set:
            return False
        self.may_be_set = False
        self._memory.stream.synchronize()
        was_set, self._word[0] = bool(self._word[0]), 0
        return was_set
