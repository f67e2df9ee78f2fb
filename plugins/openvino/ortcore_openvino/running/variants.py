"""One graph's networks, and the choice among them for each call."""

import threading
import time
from collections.abc import Sequence

from ortcore.plugin import Array, CompileError, Declined, RunContext
from ortcore_openvino.network.checks import Remedy
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.caller import Alarm, Caller
from ortcore_openvino.running.compiled import CompiledNetwork
from ortcore_openvino.running.compiler import Compiler, Order
from ortcore_openvino.running.crowd import Crowd
from ortcore_openvino.running.specializer import Specializer

# Without these, taking care over NaN costs too little to be worth a second network.
_HEAVY = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN", "Einsum")
# After a call that needed care, some go straight to the careful network: more the more there were.
_MISHAPS_A_CALL, _MAX_CAREFUL_CALLS = 2, 32


class Variants:
    def __init__(self, compiler: Compiler, budget: Budget) -> None:
        self._compiler = compiler
        careful = not any(word in node.op_type for node in compiler.graph for word in _HEAVY)
        self._order = Order(careful)
        self._general = general = self._caller(self._order)
        self._careful = general if careful else None
        helps = Specializer.could_help(compiler)
        self._specializer = Specializer(compiler, general, careful, budget) if helps else None
        self._crowd = Crowd(compiler, general, careful, budget)
        # An entry for each call in progress. A list is safe to change without a lock.
        self._running: list[None] = []
        self._mishaps = self._careful_calls = 0
        self._lock = threading.Lock()

    def _caller(self, order: Order) -> Caller:
        return Caller(self._compiler.compile(order), profiling=self._compiler.context.profiling)

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> list[Array]:
        if self._careful_calls > 0:
            self._careful_calls -= 1
            return self._careful_caller()(inputs, run)
        running, specializer = self._running, self._specializer
        running.append(None)
        try:
            if len(running) > 1:
                if shared := self._crowd.caller:
                    return shared(inputs, run)
                self._crowd.note(len(running))
            if specializer is None:
                return self._general(inputs, run)
            shapes = tuple([array.shape for array in inputs])
            if caller := specializer.find(shapes):
                return caller(inputs, run)
            start = time.perf_counter()
            outputs = self._general(inputs, run)
            specializer.note(shapes, time.perf_counter() - start)
            return outputs
        except Alarm as alarm:
            if alarm.remedy != Remedy.CARE:
                raise
            # In a model that always makes an infinity, the quick network would run in vain.
            self._mishaps += 1
            self._careful_calls = min(self._mishaps // _MISHAPS_A_CALL, _MAX_CAREFUL_CALLS)
            return self._careful_caller()(inputs, run)
        finally:
            running.pop()

    def _careful_caller(self) -> Caller:
        with self._lock:
            if self._careful is None:
                try:
                    self._careful = self._caller(Order(careful=True))
                except CompileError as error:
                    raise Declined(f"a value is not finite, and {error}") from None
            return self._careful

    def complete(self) -> CompiledNetwork:
        """The general network, in a form that needs nothing from the graph."""
        general = self._general.compiled
        return (
            self._compiler.compile(self._order._replace(complete=True)) if general.lent else general
        )

    def notes(self) -> list[str]:
        notes = list(self._general.compiled.manifest.notes)
        for shapes, caller in list(self._specializer.callers.items() if self._specializer else ()):
            notes.append(f"specialized for input shapes {', '.join(str(list(s)) for s in shapes)}")
            notes += caller.compiled.manifest.notes
        if self._crowd.caller:
            notes.append("calls that overlap run side by side, each on a share of the cores")
        if self._careful not in (None, self._general):
            notes.append("calls with NaN or infinities run on a slower network that keeps them")
        return notes

    def settle(self) -> None:
        self._crowd.job.wait()
        if self._specializer:
            self._specializer.job.wait()

    def close(self) -> None:
        self._crowd.job.cancel()
        if self._specializer:
            self._specializer.close()
