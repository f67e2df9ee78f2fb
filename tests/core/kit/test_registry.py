import onnx_ir as ir
import pytest

from ortcore.plugin import KernelRegistry

FLOAT, INT = ir.DataType.FLOAT, ir.DataType.INT32


def node(op_type="Op", version=5, dtype=FLOAT, **attributes):
    value = ir.Value(name="x", type=ir.TensorType(dtype))
    return ir.node(op_type, [value], attributes, version=version)


@pytest.fixture
def kernels():
    table = KernelRegistry({"": 9})
    table.register("Op", since=3, until=6, types=[FLOAT])(lambda x, *, scale=1: x * scale)
    table.register("Op", since=7, types=[FLOAT])(lambda x, *, version: x + version)
    return table


def test_a_kernel_is_chosen_by_version_and_bound_to_its_attributes(kernels):
    for case, expected in ((node(scale=3), 6), (node(version=8), 10)):
        assert kernels.find(case).bind(case)(2) == expected


@pytest.mark.parametrize(
    ("case", "code", "detail"),
    [
        (node("Other"), "operator", "Other"),
        (node(version=2), "version", "3-6, 7-9"),
        (node(version=10), "version", "version 10"),
        (node(dtype=INT), "type", "has int32; the kernel takes float"),
        (node(colour=1), "attribute", "colour"),
    ],
)
def test_a_miss_says_what_the_cause_was(kernels, case, code, detail):
    refusal = kernels.find(case)
    assert refusal.code == code and detail in refusal.detail


def test_clashes_are_rejected(kernels):
    kernels.register("Op", types=[INT])(abs)
    with pytest.raises(ValueError, match="overlap"):
        kernels.register("Op", since=6, until=6)(abs)
