import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore import InvalidArgument
from ortcore_native import operators  # noqa: F401
from ortcore_native.lowering.table import registry
from tests.core.api.support import ROOT, parse
from tests.plugins.native.support import session


def test_the_worked_example_is_a_working_operator(monkeypatch, tmp_path):
    page = (ROOT / "docs/native.md").read_text(encoding="utf-8").split("## Adding a kernel")[1]
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.setitem(registry._kernels, ("", "ReverseSequence"), [])
    runpy.run_path(tmp_path / "example.py")
    opened = session(
        parse("""g (float[b, t, w] x, int64[n] lengths) => (float[b, t, w] y) {
            y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths) }""")
    )
    x = np.arange(66, dtype=np.float32).reshape(2, 3, 11)
    (y,) = opened.run(None, {"x": x, "lengths": [2, 3]})
    assert_array_equal(y, [x[0, [1, 0, 2]], x[1, ::-1]])
    with pytest.raises(InvalidArgument, match="ReverseSequence"):
        opened.run(None, {"x": x, "lengths": [2, 4]})
