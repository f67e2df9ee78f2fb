"""One graph's compiled models: the general one, the NaN-safe one, and those for fixed shapes."""

import threading
import time
from collections.abc import Sequence

from ortcore.plugin import Array, Compiled, CompileError, Declined, Executable, RunContext
from ortcore_openvino.building.checks import Remedy
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.caller import Alarm, Caller
from ortcore_openvino.running.compiler import Compiler, CompileRequest
from ortcore_openvino.running.saved import saved_attributes
from ortcore_openvino.running.specializer import Specializer
from ortcore_openvino.table import RECURRENT

# Without these operators, keeping NaN is so cheap that the general model is the NaN-safe one.
_HEAVY = ("Conv", "MatMul", "Gemm", "Attention", *RECURRENT, "Einsum")


class Variants(Executable):
    def __init__(self, compiler: Compiler, budget: Budget) -> None:
        self._compiler = compiler
        nan_safe = not any(word in node.op_type for node in compiler.graph for word in _HEAVY)
        self._request = CompileRequest(nan_safe)
        self._general = general = self._caller(self._request)
        self._nan_safe = general if nan_safe else None
        helps = Specializer.could_help(compiler)
        self._specializer = Specializer(compiler, general, nan_safe, budget) if helps else None
        self._lock = threading.Lock()

    def _caller(self, request: CompileRequest) -> Caller:
        return Caller(self._compiler.compile(request), profiling=self._compiler.context.profiling)

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> list[Array]:
        """Unless shapes are specialized, the inputs alone decide which model answers."""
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
            if alarm.remedy != Remedy.KEEP_NAN:
                raise
        return self._nan_safe_caller()(inputs, run)

    def _nan_safe_caller(self) -> Caller:
        with self._lock:
            if self._nan_safe is None:
                try:
                    self._nan_safe = self._caller(CompileRequest(nan_safe=True))
                except CompileError as error:
                    raise Declined(f"a value is not finite, and {error}") from None
            return self._nan_safe

    def export(self) -> Compiled:
        """The general model, in a form that needs nothing from the graph."""
        compiled = self._general.compiled
        if compiled.table_arrays:
            compiled = self._compiler.compile(self._request._replace(complete=True))
        return Compiled(bytes(compiled.to_bytes()), saved_attributes(self._compiler.target))

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        notes = list(self._general.compiled.manifest.notes)
        for shapes, caller in list(self._specializer.callers.items() if self._specializer else ()):
            notes.append(f"specialized for input shapes {', '.join(str(list(s)) for s in shapes)}")
            notes += caller.compiled.manifest.notes
        if self._nan_safe not in (None, self._general):
            notes.append("calls with NaN or infinities run on a slower model that keeps them")
        return list(dict.fromkeys(notes))

    def settle(self) -> None:
        if self._specializer:
            self._specializer.job.wait()

    def close(self) -> None:
        if self._specializer:
            self._specializer.close()
        del self._compiler, self._general, self._nan_safe, self._specializer
