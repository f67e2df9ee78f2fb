"""The binding stops what would kill the process."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from ortcore_qnn.binding import structs
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import QnnError, check_interface
from ortcore_qnn.binding.locate import file_name, find_backend
from ortcore_qnn.binding.spec import GraphSpec, Op, Tensor

FLOAT = np.dtype(np.float32)


def addition(x, constant):
    y = Tensor(FLOAT, x.shape)
    spec = GraphSpec([Op("add", "ElementWiseAdd", [x, constant], [y])], {"x": x}, {"y": y})
    return Graph.build(Backend(find_backend(), 60), "addition", spec)


def test_structs_have_the_librarys_sizes():
    kinds = structs.Tensor, structs.Quantization, structs.Param, structs.OpConfig, structs.GraphInfo
    assert [ctypes.sizeof(kind) for kind in kinds] == [144, 40, 160, 80, 88]


@pytest.mark.parametrize(
    "buffer", [np.zeros(3, FLOAT), np.zeros(4, np.float16), np.zeros((2, 4), FLOAT)]
)
def test_a_buffer_of_another_size_or_type_is_an_error(buffer):
    x = Tensor(FLOAT, (4,))
    with pytest.raises(QnnError, match="but its buffer is"):
        addition(x, Tensor(FLOAT, (4,), data=buffer))
    graph = addition(x, Tensor(FLOAT, (4,), data=np.ones(4, FLOAT)))
    with pytest.raises(QnnError, match="but its buffer is"):
        graph.execute({"x": buffer})
    strided = np.arange(8, dtype=FLOAT)[::2]
    assert graph.execute({"x": strided})["y"] == pytest.approx([1, 3, 5, 7], 1e-3)


def test_an_empty_dimension_is_an_error():
    with pytest.raises(QnnError, match="no empty tensors"):
        addition(Tensor(FLOAT, (0, 4)), Tensor(FLOAT, (4,), data=np.ones(4, FLOAT)))


@pytest.mark.parametrize(
    ("backend_id", "version", "reason"),
    [(6, (3, 0, 0), r"API 3\.0"), (6, (2, 32, 0), r"API 2\.32"), (2, (2, 40, 0), "not the HTP")],
)
def test_unknown_layouts_and_back_ends_are_refused(backend_id, version, reason):
    with pytest.raises(QnnError, match=reason):
        check_interface(structs.Interface(backend_id, b"", version), Path("library"))


def test_the_sdk_comes_before_the_wheel(tmp_path, monkeypatch):
    targets = ["x86_64-linux-clang", "aarch64-oe-linux-gcc11.2"]
    for target in (*targets, "x86_64-windows-msvc", "aarch64-windows-msvc"):
        (tmp_path / "lib" / target).mkdir(parents=True)
        (tmp_path / "lib" / target / file_name("QnnHtp")).touch()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert find_backend().is_relative_to(tmp_path.resolve())
