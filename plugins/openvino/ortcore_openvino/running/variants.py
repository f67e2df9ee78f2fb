"""One graph's networks, and the choice among them for each call."""

import threading
import time
from collections.abc import Sequence

from ortcore.plugin import Array, Compiled, CompileError, Declined, Executable, RunContext
from ortcore_openvino.building.checks import Remedy
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.caller import Alarm, Caller
from ortcore_openvino.running.compiler import Compiler, Order
from ortcore_openvino.running.saved import saved_attributes
from ortcore_openvino.running.specializer import Specializer

# Without these, taking care over NaN costs too little to be worth a second network.
_HEAVY = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN", "Einsum")


class Variants(Executable):
    def __init__(self, compiler: Compiler, budget: Budget) -> None:
        self._compiler = compiler
        careful = not any(word in node.op_type for node in compiler.graph for word in _HEAVY)
        self._order = Order(careful)
        self._general = general = self._caller(self._order)
        self._careful = general if careful else None
        helps = Specializer.could_help(compiler)
        self._specializer = Specializer(compiler, general, careful, budget) if helps else None
        self._lock = threading.Lock()

    def _caller(self, order: Order) -> Caller:
        return Caller(self._compiler.compile(order), profiling=self._compiler.context.profiling)

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> list[Array]:
        """Unless shapes are specialized, the inputs alone decide which network answers."""
        specializer = self._specializer
        try:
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
        return self._careful_caller()(inputs, run)

    def _careful_caller(self) -> Caller:
        with self._lock:
            if self._careful is None:
                try:
                    self._careful = self._caller(Order(careful=True))
                except CompileError as error:
                    raise Declined(f"a value is not finite, and {error}") from None
            return self._careful

    def export(self) -> Compiled:
        """The general model, in a form that needs nothing from the graph."""
        compiled = self._general.compiled
        if compiled.lent:
            compiled = self._compiler.compile(self._order._replace(complete=True))
        return Compiled(bytes(compiled.to_bytes()), saved_attributes(self._compiler.target))

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        notes = list(self._general.compiled.manifest.notes)
        for shapes, caller in list(self._specializer.callers.items() if self._specializer else ()):
            notes.append(f"specialized for input shapes {', '.join(str(list(s)) for s in shapes)}")
            notes += caller.compiled.manifest.notes
        if self._careful not in (None, self._general):
            notes.append("calls with NaN or infinities run on a slower network that keeps them")
        return list(dict.fromkeys(notes))

    def settle(self) -> None:
        if self._specializer:
            self._specializer.job.wait()

    def close(self) -> None:
        if self._specializer:
            self._specializer.close()
        del self._compiler, self._general, self._careful, self._specializer
