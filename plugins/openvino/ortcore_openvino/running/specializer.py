"""Compiling a model with fixed shapes, in the background, for input shapes that recur."""

import collections
import functools
import threading
from typing import TypeAlias

from ortcore.plugin import CompileError, static_shape
from ortcore_openvino.running.background import Budget, Job
from ortcore_openvino.running.caller import Caller
from ortcore_openvino.running.compiler import Compiler, CompileRequest

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

# A shape recurs if it had one in this many of the recent calls, so random lengths never do.
_SHARE = 8
# A variant is evicted for another only after this many calls that did not use it.
_STALE_AFTER_CALLS = 256
# A slow call without a variant counts as several, since fewer of those repay a compilation.
_SECONDS_A_CALL, _MOST_EXTRA_CALLS = 0.04, 7
# Each holds its own packed weights, which OpenVINO cannot share between compiled models.
_MAX_VARIANTS = 4
# Fixed shapes save some microseconds a node, which calls far slower than that would not notice.
_SLOWEST_SECONDS_A_NODE = 3e-4
_FOREVER = 2**62


class Specializer:
    def __init__(self, compiler: Compiler, general: Caller, nan_safe: bool, budget: Budget) -> None:
        self._compiler, self._nan_safe, self._budget = compiler, nan_safe, budget
        self._estimate = general.compiled.manifest.own_bytes
        graph = compiler.graph
        # Convolutions also get other kernels and layouts once their sizes are known.
        always = sum("Conv" in node.op_type for node in graph) > 1
        self._slowest = _FOREVER if always else _SLOWEST_SECONDS_A_NODE * (len(graph) + 50)
        self._after = compiler.target.options.specialize_after
        self._recent: collections.deque[Shapes] = collections.deque(maxlen=self._after * _SHARE)
        self.callers: dict[Shapes, Caller] = {}
        self.job: Job[None] = Job()
        self._clock = 0
        self._last_used: dict[Shapes, int] = {}
        # When each shape was last tried, so that one which did not fit is not tried at once.
        self._tried: dict[Shapes, int] = {}
        # The sizes of the variants that were compiled, but did not fit the budget.
        self._sizes: dict[Shapes, int] = {}
        self._lock = threading.Lock()
        self._closed = False

    @staticmethod
    def could_help(compiler: Compiler) -> bool:
        graph, target = compiler.graph, compiler.target
        if not (target.options.specialize_after and target.options.specialize_bytes):
            return False
        return any(static_shape(value) is None for value in graph.inputs)

    def find(self, shapes: Shapes) -> Caller | None:
        self._clock += 1
        if (caller := self.callers.get(shapes)) is not None:
            self._last_used[shapes] = self._clock
        return caller

    def note(self, shapes: Shapes, seconds: float) -> None:
        """Count a call that the general model ran, and start compiling if its shapes recur."""
        with self._lock:
            self._recent.append(shapes)
            self._clock += min(int(seconds / _SECONDS_A_CALL), _MOST_EXTRA_CALLS)
            if seconds > self._slowest or self._recent.count(shapes) < self._after:
                return
            if shapes in self.callers or not self._is_stale(self._tried.get(shapes, -_FOREVER)):
                return
            self._tried = {known: at for known, at in self._tried.items() if not self._is_stale(at)}
            if self.job.start(functools.partial(self._specialize, shapes)):
                self._tried[shapes] = self._clock

    def _is_stale(self, call: int) -> bool:
        return self._clock - call > _STALE_AFTER_CALLS

    def _specialize(self, shapes: Shapes) -> None:
        compiler, estimate = self._compiler, self._sizes.get(shapes, self._estimate)
        if not self._make_room(estimate):
            return
        # An empty input keeps its sizes open: see `claims`.
        given = zip(compiler.graph.inputs, shapes)
        named = {str(value.name): shape for value, shape in given if all(shape)}
        try:
            compiled = compiler.compile(CompileRequest(self._nan_safe, named))
        except CompileError as error:
            compiler.context.log.info("OpenVINO keeps its general model for %s: %s", shapes, error)
            compiled = None
        finally:
            self._budget.give(estimate)
        with self._lock:
            if compiled is None or self._closed:
                self._tried[shapes] = _FOREVER
            elif self._make_room(compiled.manifest.own_bytes):
                self._last_used[shapes] = self._clock
                self.callers[shapes] = Caller(compiled, profiling=compiler.context.profiling)
            else:
                self._sizes[shapes] = compiled.manifest.own_bytes

    def _make_room(self, size: int) -> bool:
        while len(self.callers) >= _MAX_VARIANTS or not self._budget.take(size):
            oldest = min(list(self.callers), key=self._last_used.__getitem__, default=None)
            if oldest is None or not self._is_stale(self._last_used[oldest]):
                return False
            self._drop(oldest)
        return True

    def _drop(self, shapes: Shapes) -> None:
        if caller := self.callers.pop(shapes, None):
            self._budget.give(caller.compiled.manifest.own_bytes)
            del self._last_used[shapes]

    def close(self) -> None:
        self.job.cancel()
        with self._lock:
            self._closed = True
            for shapes in list(self.callers):
                self._drop(shapes)
