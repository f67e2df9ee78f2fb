"""Every kernel compiles with the real NVRTC, which needs no GPU."""

import re
from importlib import resources

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import EPFail
from ortcore.plugin import is_float, wide
from ortcore_cuda import kernels
from ortcore_cuda.card import kernel_cache
from ortcore_cuda.kernels import C_TYPES, source
from ortcore_cuda.native.nvrtc import Compiler
from ortcore_cuda.operators import kernels as operators
from tests.plugins.cuda import double, shim
from tests.plugins.cuda.support import BF16, F16, F32, F64, run

I64, U8 = np.dtype(np.int64), np.dtype(np.uint8)
_NO_SPILLS = ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]
_REDUCE = {"Combine": "Sum", "IDENTITY": "0"}


def _codes(bits, zero):
    macros = {"BITS": bits, "Word": np.dtype(f"u{bits}"), "Zero": U8 if zero is None else zero}
    return macros | {"HAS_ZEROS": zero is not None, "FLOAT_ZEROS": macros["Zero"] != U8}


# Each file with each type, and each side of each of its switches.
WRITTEN = [
    *(
        source("softmax", T=t, LOGARITHM=log)
        for t, log in ((F32, 0), (F16, 0), (BF16, 1), (F64, 1))
    ),
    *(
        source("layer_norm", T=t, WIDTH=width, CENTRED=t != BF16)
        for t, width in ((F32, 4), (F16, 8), (F16, 2), (BF16, 1), (F64, 2))
    ),
    *(source("bias_gelu", T=t, WIDTH=2, TANH=t != F32) for t in (F32, F16, BF16, F64)),
    *(
        source("reduce", T=t, Out=t, Total=wide(t), COOPERATIVE=t != BF16, **_REDUCE)
        for t in (F32, F16, BF16, F64, I64, np.dtype(np.uint64))
    ),
    source("reduce", T="bool", Out="bool", Total=I64, Combine="Max", IDENTITY="0", COOPERATIVE=1),
    *(
        source("attention", T=t, Mask=t, HEAD=n, WARPS=4, ROWS=rows, MASKED=n < 256, CAPPED=n > 64)
        for t, n, rows in ((F32, 128, 4), (F32, 256, 2), (F16, 64, 1), (BF16, 32, 4))
    ),
    *(
        source("attention_mma", T=t, Mask=F32, HEAD=n, MASKED=n < 256, CAPPED=n != 128)
        for t, n in ((F16, 128), (BF16, 64))
    ),
    source("attention_mma", T=F16, Mask=F16, HEAD=256, MASKED=0, CAPPED=1).with_args_in_memory,
    source("scan", T=I64, Combine="Product", IDENTITY=1),
    source("last_updates", T="int"),
    source("merge_parts", T=F16),
    source("rotate", T=BF16),
    source("append_heads", T=F16).with_args_in_memory,
    *(
        source("multiply_blocks", T=t, ROWS=rows, COLUMNS=4, BLOCK_SIZE=32, **_codes(bits, zero))
        for t, rows, bits, zero in ((F16, 1, 4, None), (F32, 4, 8, U8), (BF16, 2, 2, BF16))
    ),
    source("dequantize_blocks", T=F16, Index=I64, WIDTH=8, **_codes(4, U8)),
    *(
        source("recur", T=t, GATES=gates, LINEAR_BEFORE_RESET=0, TILE=tile, WIDTH=16 // t.itemsize)
        for t, gates, tile in ((F32, 4, 4), (F32, 3, 4), (F64, 1, 1))
    ),
    source("gather", T="unsigned", Index=I64, WIDTH=4),
    source("gather_elements", T="unsigned char", Index="int"),
    *(source("matmul", T=t) for t in (F16, I64)),
    *(source("convolve", T=t) for t in (F32, BF16)),
    *(source("pool", T=t, AVERAGE=t == F64) for t in (F16, F64)),
]


@pytest.fixture(scope="module", params=[80, 90], ids="sm_{}".format)
def compiler(request):
    try:
        return Compiler(request.param)
    except EPFail as error:
        pytest.skip(str(error))


def test_every_file_is_listed():
    files = {path.name for path in resources.files(kernels).iterdir() if path.name.endswith(".cu")}
    assert files == {"elementwise.cu", *(f"{kernel.name}.cu" for kernel in WRITTEN)}


@pytest.mark.parametrize("kernel", WRITTEN, ids=lambda k: f"{k.name} {dict(k.macros)['T']}")
def test_a_written_kernel_compiles_and_keeps_to_its_registers(compiler, kernel):
    binary = compiler.compile(kernel, _NO_SPILLS)
    assert binary.startswith(b"\x7fELF") and kernel.name.encode() in binary


def _elementwise_nodes(dtype):
    """A chain through every elementwise operator whose definition allows `dtype`."""
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    name = f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
    variants = {"Mod": [{"fmod": 0}, {"fmod": 1}], "Gelu": [{}, {"approximate": "tanh"}]}
    variants["BitShift"] = [{"direction": "LEFT"}, {"direction": "RIGHT"}]
    variants["Cast"] = [{"to": onnx.helper.np_dtype_to_tensor_dtype(to)} for to in C_TYPES]
    op_types = {
        k.op_type
        for k in operators
        if k.function.__module__.endswith("elementwise")
        and not k.domain
        and code in k.types.get(0, [code])
    }
    nodes, last = [], "x"
    for op_type in sorted(op_types - {"Where"}):
        schema = onnx.defs.get_schema(op_type)
        allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
        for attributes in variants.get(op_type, [{}]) * (
            name in allowed[schema.inputs[0].type_str]
        ):
            count = 2 if schema.max_input > 3 else schema.min_input
            raw, same = f"raw{len(nodes)}", f"v{len(nodes)}"
            nodes.append(make_node(op_type, [last, "x"][:count], [raw], **attributes))
            nodes.append(make_node("CastLike", [raw, "x"], [same]))
            last = same
    return [*nodes, make_node("Where", ["flag", last, "x"], ["y"])]


@pytest.fixture(scope="module")
def generated():
    """The kernels that the provider generates for all its formulas in all its types."""
    with pytest.MonkeyPatch.context() as patch, double.installed() as machine:
        # Long chains, because each compilation has a fixed cost. They are not run.
        patch.setattr("ortcore.kit.chains._MAX_STEPS", 200)
        patch.setattr(shim, "load", lambda text: lambda *launch: None)
        patch.setattr("ortcore_cuda.faults.FaultFlag.take", lambda flag: False)
        for dtype in C_TYPES:
            # One lane of a float's long formulas is enough; packs are tried with the integers.
            size = 3 if is_float(dtype) else 4
            run(
                _elementwise_nodes(dtype),
                {"x": np.ones(size, dtype), "flag": np.ones(size, bool)},
                opset=29,
            )
        for dtype in (F16, BF16):
            ones = np.ones(4, dtype)
            nodes = [
                make_node("BatchNormalization", [*"xcccc"], ["a"]),
                make_node("Add", ["a", "a"], ["y"]),
            ]
            run(nodes, {"x": np.ones((1, 4, 4), dtype), "c": ones})
        x = np.ones((1, 1, 2, 2), F32)
        reductions = [f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp")]
        run([make_node(op, ["x"], [op]) for op in reductions], {"x": x}, reductions)
        masked = make_node("Attention", [*"xxxm"], ["y"], is_causal=1)
        run([masked], {"x": x, "m": np.ones((2, 2), bool)})
        quantizers = [
            make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
            make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
        ]
        run(quantizers, {"x": x})
        bounds = {"start": np.float32(0), "end": np.float32(8), "step": np.float32(1)}
        run([make_node("Range", [*bounds], ["r"]), make_node("Exp", ["r"], ["y"])], bounds)
        return machine.sources


def test_generated_kernels_compile(compiler, generated):
    chains = [dict(kernel.macros) for kernel in generated if kernel.name == "elementwise"]
    text = " ".join(chain["FORMULA"] for chain in chains)
    helpers = {
        "quotient",
        "leftover",
        "sigmoid",
        "softplus",
        "clamp",
        "gelu_erf",
        "gelu_tanh",
        "erf",
    }
    assert helpers <= set(re.findall(r"\w+", text))
    assert {chain["Out"] for chain in chains} == set(C_TYPES.values())
    for kernel in generated:
        assert compiler.compile(kernel).startswith(b"\x7fELF")


def test_a_kernel_that_does_not_compile_shows_the_log(compiler):
    with pytest.raises(EPFail, match=r"(?s)matmul.cu did not compile.*no_such_type"):
        compiler.compile(source("matmul", T="no_such_type"))


def test_gpus_newer_and_older_than_the_compiler(compiler):
    assert b".entry matmul" in Compiler(990).compile(source("matmul", T=F32))
    with pytest.raises(EPFail, match=r"compute capability 3\.5"):
        Compiler(35)


def test_compiled_kernels_are_kept_on_disk_until_our_code_changes(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("ortcore_cuda.gpu.kernel_cache", kernel_cache)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run_in_a_new_process():
        monkeypatch.setattr("ortcore_cuda.card._cards", {})
        nodes, feed = [make_node("Neg", ["x"], ["y"])], {"x": np.ones(3, F32)}
        assert run(nodes, feed, kernel_cache_dir="~/kernels")[0].tolist() == [-1] * 3

    run_in_a_new_process()
    with monkeypatch.context() as patch:
        patch.delattr("ortcore_cuda.native.nvrtc.Compiler.compile")
        run_in_a_new_process()
    monkeypatch.setattr("ortcore_cuda.card.code_digest", lambda package: "other code")
    run_in_a_new_process()
    assert len(list((tmp_path / "kernels").iterdir())) == 2
