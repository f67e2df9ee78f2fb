"""Running, on any x86 with AVX2, the kernels that are written for AVX-512 and VNNI.

Tiles, packing and masks are those of the other CPU. Only its own instructions are replaced, by what
Intel's manual says they do, and LLVM splits the wide vectors.
"""

import contextlib
import re
from dataclasses import replace
from unittest import mock

from ortcore_native import codegen, target

_DECLARATION = re.compile(r"^declare (<.+>) @llvm\.x86\.(avx512\.[\w.]+)\((.+)\)$", re.M)
_ORDERING = re.compile(r'call (<[^>]+>) asm sideeffect "", "=v,0"\((.+?)\) nounwind.*')
_HALVES = {
    "avx512.pmaddubs.w.512": "avx2.pmadd.ub.sw",
    "avx512.pmaddw.d.512": "avx2.pmadd.wd",
    "avx512.pshuf.b.512": "avx2.pshuf.b",
}


def _parsed(vector):
    lanes, element = vector.strip("<>").split(" x ")
    return int(lanes), element


def _picked(vector, first, second, lanes):
    indices = ", ".join(f"i32 {lane}" for lane in lanes)
    return f"shufflevector {vector} {first}, {vector} {second}, <{len(lanes)} x i32> <{indices}>"


def _by_halves(name, result, operand):
    """These instructions keep to 128-bit lanes, so AVX2's do the same on each half."""
    (count, element), (given, kind) = _parsed(result), _parsed(operand)
    half, part = f"<{count // 2} x {element}>", f"<{given // 2} x {kind}>"
    for n, lanes in enumerate((range(given // 2), range(given // 2, given))):
        yield f"%a{n} = {_picked(operand, '%x0', 'poison', lanes)}"
        yield f"%b{n} = {_picked(operand, '%x1', 'poison', lanes)}"
        yield f"%y{n} = call {half} @llvm.x86.{name}({part} %a{n}, {part} %b{n})"
    yield f"%y = {_picked(half, '%y0', '%y1', range(count))}"


def _vpdpbusd(result, operand):
    count, _ = _parsed(operand)
    wide = f"<{count} x i32>"
    yield f"%a = zext {operand} %x1 to {wide}"
    yield f"%b = sext {operand} %x2 to {wide}"
    yield f"%products = mul {wide} %a, %b"
    for n, (total, before) in enumerate(zip(("s0", "s1", "s2", "y"), ("x0", "s0", "s1", "s2"))):
        yield f"%p{n} = {_picked(wide, '%products', 'poison', range(n, count, 4))}"
        yield f"%{total} = add {result} %{before}, %p{n}"


def _definition(declaration):
    result, name, operands = declaration[1], declaration[2], declaration[3].split(", ")
    if name in _HALVES:
        body = _by_halves(_HALVES[name], result, operands[0])
    else:
        body = _vpdpbusd(result, operands[1])
    parameters = ", ".join(f"{operand} %x{n}" for n, operand in enumerate(operands))
    head = f"define internal {result} @{name}({parameters}) alwaysinline {{"
    return "\n".join([head, *body, f"ret {result} %y", "}"])


def _for_avx2(text):
    text = _DECLARATION.sub(_definition, text).replace("@llvm.x86.avx512.", "@avx512.")
    return _ORDERING.sub(r"freeze \2", text)


@contextlib.contextmanager
def standing_in_for(cpu):
    """Sessions that are opened meanwhile have the kernels of that CPU."""
    triple, compile_it = target.host().triple, codegen.object_file
    chosen, real = target.named(cpu, triple), target.named("haswell", triple)
    # Equal targets share their machine code, and the host may be that very CPU.
    chosen = replace(chosen, features=(*chosen.features, "stand-in"))

    def object_file(source):
        return compile_it(codegen.Source(_for_avx2(source.text), real))

    with (
        mock.patch.object(target, "chosen", lambda cpu: chosen),
        mock.patch.object(codegen, "object_file", object_file),
    ):
        yield
