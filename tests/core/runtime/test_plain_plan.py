"""A plan is plain data, which the runtime runs without ONNX's libraries."""

import pickle

import numpy as np
import onnx_ir as ir
import pytest

from ortcore import InferenceSession
from ortcore.contract.types import ELEMENT_NUMBERS, dtype_of, element_name
from ortcore.plugin import numpy_dtype
from tests.core.api.support import NUMPY, parse, python, script

MODEL = """g (int64 steps, bfloat16[n] x) => (bfloat16[n] y, bfloat16[k, n] all) {
    negated = Neg(x)
    y, all = Loop(steps, "", negated) <
        body = step (int64 i, bool go, bfloat16[n] sum) => (bool go, bfloat16[n] a, bfloat16[n] a) {
            a = Add(sum, x)
        }>
}"""

PROGRAM = """
    import pickle, sys
    import numpy as np
    from ortcore.contract.executable import Executable, RunContext
    from ortcore.contract.memory import HOST, Transfers
    from ortcore.runtime.compiled import CompiledStage
    from ortcore.runtime.engine import Engine
    from ortcore.runtime.program import Program
    import ortcore.runtime.deferred, ortcore.runtime.state, ortcore.runtime.observers.dump
    import ortcore.runtime.observers.trace, ortcore.runtime.forks, ortcore.contract.hooks

    interface, plan = pickle.load(open(sys.argv[1], "rb"))

    class Stored(Executable):
        def __init__(self, entry):
            self.function = {"Neg": np.negative, "Add": np.add}[entry.nodes[0].op_type]

        def __call__(self, inputs, run):
            return [self.function(*inputs)]

    def load(step):
        return CompiledStage(Stored(step.entry), HOST, step.entry, None, allowed=False)

    program = Program(plan, load, Transfers(()))
    engine = Engine(interface, Transfers(()), lambda departures: (program, program))
    y, rows = engine.run(None, {"steps": 3, "x": [1, 2]}, RunContext())
    print(y.dtype, y.tolist(), rows.tolist())
    print([(port.name, port.type) for port in interface.inputs], interface.metadata.graph_name)
    print(engine.explain().summary())
    print([name for name in ("onnx", "onnx_ir", "sympy") if name in sys.modules])
"""


def test_a_stored_plan_runs_without_onnx(tmp_path):
    engine = (session := InferenceSession(parse(MODEL), providers=[NUMPY]))._engine
    (tmp_path / "plan").write_bytes(pickle.dumps((engine.interface, engine.program.plan)))
    printed, _ = python(script(tmp_path, PROGRAM), tmp_path / "plan")
    assert printed.splitlines() == [
        "bfloat16 [2.0, 4.0] [[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]]",
        "[('steps', 'tensor(int64)'), ('x', 'tensor(bfloat16)')] g",
        session.explain().summary(),
        "[]",
    ]


@pytest.mark.parametrize("element", [kind for kind in ir.DataType if kind], ids=str)
def test_type_names_agree_with_onnx(element):
    name = element.name.lower()
    assert ELEMENT_NUMBERS[name] == int(element)
    assert dtype_of(f"tensor({name})") == numpy_dtype(element)
    assert element_name(np.dtype(numpy_dtype(element))) == name
