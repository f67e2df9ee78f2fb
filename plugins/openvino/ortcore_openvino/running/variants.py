"""One graph's networks: one for any shapes, and faster ones for the shapes that recur."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Sequence
from typing import TypeAlias

from ortcore.plugin import Array, CompileError, Context, Declined, RunContext, static_shape
from ortcore_openvino.network.checks import Remedy
from ortcore_openvino.options import OpenVINOOptions
from ortcore_openvino.running.caller import Alarm, Caller
from ortcore_openvino.running.compiled import CompiledNetwork
from ortcore_openvino.running.compiler import Compiler

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

# A shape recurs if it had one call in this many lately, so random lengths never do.
_SHARE = 8
# A variant gives way to another only after this many calls that had no use for it.
_STALE_AFTER_CALLS = 256
# Without these, taking care over NaN costs too little to be worth a second network.
_HEAVY = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN", "Einsum")


@functools.cache
def _worker(process: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, "ortcore-openvino")


class Budget:
    """The bytes that one session may spend on variants."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._lock = threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._left
            self._left -= size if fits else 0
            return fits

    def give(self, size: int) -> None:
        with self._lock:
            self._left += size


class Variants:
    def __init__(
        self, compiler: Compiler, options: OpenVINOOptions, budget: Budget, context: Context
    ) -> None:
        graph = compiler.graph
        self._compiler, self._budget, self._context = compiler, budget, context
        self._names = [str(value.name) for value in graph.inputs]
        self._is_careful = not any(word in node.op_type for node in graph for word in _HEAVY)
        self.general = self._caller(compiler.compile(careful=self._is_careful))
        self._careful = self.general if self._is_careful else None
        is_fixed = all(static_shape(value) is not None for value in graph.inputs)
        self._after = 0 if is_fixed or not options.specialize_bytes else options.specialize_after
        self._recent: collections.deque[Shapes] = collections.deque(maxlen=self._after * _SHARE)
        self.fixed: dict[Shapes, Caller] = {}
        self._calls = 0
        self._last_used: dict[Shapes, int] = {}
        # When each shape was last considered, so that one which did not fit is not tried at once.
        self._tried: dict[Shapes, int] = {}
        self._job: concurrent.futures.Future[None] | None = None
        self._lock = threading.Lock()

    def _caller(self, compiled: CompiledNetwork) -> Caller:
        return Caller(compiled, profiling=self._context.profiling)

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> list[Array]:
        caller = self.general
        if self._after:
            shapes = tuple([array.shape for array in inputs])
            self._calls += 1
            caller = self.fixed.get(shapes, caller)
            if caller is not self.general:
                self._last_used[shapes] = self._calls
        try:
            outputs = caller(inputs, run)
        except Alarm as alarm:
            if alarm.remedy != Remedy.CARE:
                raise
            return self._careful_caller()(inputs, run)
        if self._after and caller is self.general:
            self._consider(shapes)
        return outputs

    def _careful_caller(self) -> Caller:
        with self._lock:
            if self._careful is None:
                try:
                    self._careful = self._caller(self._compiler.compile(careful=True))
                except CompileError as error:
                    raise Declined(f"a value is not finite, and {error}") from None
            return self._careful

    def _consider(self, shapes: Shapes) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._recent.append(shapes)
            if self._recent.count(shapes) < self._after or (self._job and not self._job.done()):
                return
            self._tried = {s: at for s, at in self._tried.items() if not self._is_stale(at)}
            if shapes not in self._tried and shapes not in self.fixed:
                self._tried[shapes] = self._calls
                self._job = _worker(os.getpid()).submit(self._specialize, shapes)
        except RuntimeError:  # The interpreter is shutting down.
            self._after = 0
        finally:
            self._lock.release()

    def _is_stale(self, call: int) -> bool:
        return self._calls - call > _STALE_AFTER_CALLS

    def _specialize(self, shapes: Shapes) -> None:
        estimate = self.general.compiled.manifest.own_bytes
        if not self._make_room(estimate):
            return
        try:
            named = dict(zip(self._names, shapes))
            compiled = self._compiler.compile(careful=self._is_careful, shapes=named)
        except CompileError as error:
            self._context.log.info("OpenVINO keeps its general model for %s: %s", shapes, error)
            self._tried[shapes] = 2**62
            return
        finally:
            self._budget.give(estimate)
        if self._make_room(compiled.manifest.own_bytes):
            self._last_used[shapes] = self._calls
            self.fixed[shapes] = self._caller(compiled)
        else:
            self._tried[shapes] = 2**62

    def _make_room(self, size: int) -> bool:
        while not self._budget.take(size):
            oldest = min(self.fixed, key=self._last_used.__getitem__, default=None)
            if oldest is None or not self._is_stale(self._last_used[oldest]):
                return False
            self._budget.give(self.fixed.pop(oldest).compiled.manifest.own_bytes)
            del self._last_used[oldest]
        return True

    def settle(self) -> None:
        if self._job and not self._job.cancelled():
            self._job.result()

    def close(self) -> None:
        self._after = 0
        if self._job and not self._job.cancel():
            concurrent.futures.wait([self._job], timeout=0)
        while self.fixed:
            self._budget.give(self.fixed.popitem()[1].compiled.manifest.own_bytes)
