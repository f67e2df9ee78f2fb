"""A network for calls from several threads at once.

OpenVINO gives one call all the cores and has the others wait. Giving each call a share of the
cores gets more done, but would slow a call that comes alone. So both networks are kept.
"""

import functools

from ortcore.plugin import CompileError
from ortcore_openvino.running.background import Budget, Job
from ortcore_openvino.running.caller import Caller
from ortcore_openvino.running.compiler import Compiler, Order

# Overlapping calls after which the second network is compiled.
_OVERLAPS_NEEDED = 8


class Crowd:
    def __init__(self, compiler: Compiler, general: Caller, careful: bool, budget: Budget) -> None:
        self._compiler, self._careful, self._budget = compiler, careful, budget
        self._size = general.compiled.manifest.own_bytes
        self._overlaps = 0 if compiler.target.may_choose_streams else None
        self._most = 0
        self.caller: Caller | None = None
        self.job: Job[None] = Job()

    def note(self, calls: int) -> None:
        """So many calls are in progress."""
        if self._overlaps is not None:
            self._overlaps += 1
            self._most = max(self._most, calls)
            if self._overlaps >= _OVERLAPS_NEEDED:
                self._overlaps = None
                self.job.start(functools.partial(self._compile, self._most))

    def _compile(self, streams: int) -> None:
        if not self._budget.take(self._size):
            return
        context = self._compiler.context
        try:
            compiled = self._compiler.compile(Order(self._careful, streams=streams))
        except CompileError as error:
            self._budget.give(self._size)
            context.log.info("OpenVINO keeps running calls one at a time: %s", error)
        else:
            self.caller = Caller(compiled, profiling=context.profiling)
