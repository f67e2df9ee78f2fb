"""Translating the kit's formulas, which have C's types and meaning, into WGSL."""

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortcore.plugin import wide
from ortcore_webgpu.shaders.storage import KINDS, DType, narrowed, wgsl_type

# Mixed operands take the later of their kinds.
_PROMOTION = ("i32", "u32", "i64", "u64", "f32")
_CASTS: dict[str, DType] = {"float": np.dtype(np.float32), "u64": np.dtype(np.uint64)}
_ARITHMETIC = {ast.Add: ("add", "+"), ast.Sub: ("subtract", "-"), ast.Mult: ("multiply", "*")}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
# By the library's name, the operator for 32-bit integers, and whether the operands are swapped.
_COMPARISONS = {
    ast.Lt: ("less", "<", False),
    ast.Gt: ("less", "<", True),
    ast.LtE: ("at_most", "<=", False),
    ast.GtE: ("at_most", "<=", True),
    ast.Eq: ("equal", "==", False),
    ast.NotEq: ("equal", "==", False),
}
_DEFINED = {
    "clamp": "minimum({2}, maximum({1}, {0}))",
    "with_sign_of_divisor": "pick(({0} != 0) & (({0} < 0) != ({1} < 0)), {0} + {1}, {0})",
}
_DEFINED_FOR_INTEGERS = {
    "maximum": "pick({0} > {1}, {0}, {1})",
    "minimum": "pick({0} < {1}, {0}, {1})",
}
_CONVERSIONS = {
    ("bool", "Long"): "long_of(u32({}), 0u)",
    ("i32", "Long"): "long_of_i32({})",
    ("u32", "Long"): "long_of({}, 0u)",
    ("f32", "Long"): "long_of_f32({})",
    ("Long", "Long"): "{}",
    ("Long", "i32"): "i32(low_word({}))",
    ("Long", "u32"): "low_word({})",
    ("Long", "bool"): "!equal_long({}, Long())",
    ("f32", "i32"): "i32(low_word(long_of_f32({})))",
    ("f32", "u32"): "low_word(long_of_f32({}))",
    ("f32", "bool"): "!is_zero({})",
}


class Term(NamedTuple):
    name: str
    kind: str


@functools.cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


class Body:
    """The statements of a function, each of which names one value."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.can_fault = False

    def let(self, text: str, kind: str) -> Term:
        name = f"v{len(self.statements)}"
        self.statements.append(f"  let {name}: {wgsl_type(kind)} = {text};")
        return Term(name, kind)

    def function(self, signature: str, result: Term) -> str:
        head = f"fn {signature} -> {wgsl_type(result.kind)} {{"
        return "\n".join([head, *self.statements, f"  return {result.name};", "}"])

    def compute(self, formula: str, operands: Sequence[Term], dtype: DType) -> Term:
        """The formula's value, rounded to the type."""
        return self._cast(self._value(_parsed(formula), operands, dtype), dtype)

    def _cast(self, term: Term, dtype: DType) -> Term:
        term = self._as(term, KINDS[dtype])
        text = narrowed(term.name, dtype)
        return term if text == term.name else self.let(text, term.kind)

    def _as(self, term: Term, kind: str) -> Term:
        if term.kind == kind:
            return term
        pair = wgsl_type(term.kind), wgsl_type(kind)
        plain = f"f32_of_{term.kind}({{}})" if pair == ("Long", "f32") else f"{kind}({{}})"
        return self.let(_CONVERSIONS.get(pair, plain).format(term.name), kind)

    def _promoted(self, *terms: Term) -> tuple[str, list[str]]:
        kinds = (term.kind for term in terms if term.kind != "bool")
        kind = max(kinds, key=_PROMOTION.index, default="i32")
        return kind, [self._as(term, kind).name for term in terms]

    def _value(self, node: ast.expr, operands: Sequence[Term], dtype: DType) -> Term:
        def values(*nodes: ast.expr) -> list[Term]:
            return [self._value(each, operands, dtype) for each in nodes]

        match node:
            case ast.Set([ast.Constant(int(position))]):
                return operands[position]
            case ast.Constant(number):
                return self.let(repr(number), "f32" if isinstance(number, float) else "i32")
            case ast.UnaryOp(operator, operand):
                return self._unary(operator, *values(operand))
            case ast.BinOp(left, ast.LShift() | ast.RShift() as operator, right):
                return self._shift(isinstance(operator, ast.LShift), *values(left, right))
            case ast.BinOp(left, operator, right):
                return self._binary(operator, *values(left, right))
            case ast.Compare(left, [comparison], [right]):
                return self._compare(comparison, *values(left, right))
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, values(*arguments), dtype)
        raise NotImplementedError(f"a formula cannot have {ast.unparse(node)}")

    def _unary(self, operator: ast.unaryop, term: Term) -> Term:
        kind, (x,) = self._promoted(term)
        if isinstance(operator, ast.Invert):
            return self.let(f"~{x}", kind)
        is_plain = kind in ("i32", "u32")
        return self.let(f"{kind}() - {x}" if is_plain else f"negate_{_suffix(kind)}({x})", kind)

    def _shift(self, is_left: bool, term: Term, amount: Term) -> Term:
        (kind, (x,)), count = self._promoted(term), self._as(amount, "u32").name
        if wgsl_type(kind) != "Long":
            return self.let(f"{x} {'<<' if is_left else '>>'} {count}", kind)
        return self.let(f"shift_{'left_long' if is_left else f'right_{kind}'}({x}, {count})", kind)

    def _binary(self, operator: ast.operator, left: Term, right: Term) -> Term:
        if isinstance(operator, ast.Div):
            return self._division("quotient", left, right)
        kind, (x, y) = self._promoted(left, right)
        if type(operator) in _BITWISE:
            return self.let(f"{x} {_BITWISE[type(operator)]} {y}", kind)
        name, sign = _ARITHMETIC[type(operator)]
        is_plain = kind in ("i32", "u32")
        return self.let(
            f"{x} {sign} {y}" if is_plain else f"{name}_{_suffix(kind)}({x}, {y})", kind
        )

    def _division(self, name: str, left: Term, right: Term) -> Term:
        kind, (x, y) = self._promoted(left, right)
        if kind == "u32":
            return self.let(f"{x} {'/' if name == 'quotient' else '%'} {y}", kind)
        return self.let(f"{'divide' if kind == 'f32' else name}_{kind}({x}, {y})", kind)

    def _compare(self, comparison: ast.cmpop, left: Term, right: Term) -> Term:
        name, sign, is_swapped = _COMPARISONS[type(comparison)]
        kind, (x, y) = self._promoted(*((right, left) if is_swapped else (left, right)))
        suffix = _suffix(kind) if name == "equal" else kind
        test = f"({x} {sign} {y})" if kind in ("i32", "u32") else f"{name}_{suffix}({x}, {y})"
        return self.let("!" * isinstance(comparison, ast.NotEq) + test, "bool")

    def _call(self, name: str, terms: Sequence[Term], dtype: DType) -> Term:
        is_integer = all(term.kind != "f32" for term in terms)
        if formula := _DEFINED.get(name) or (is_integer and _DEFINED_FOR_INTEGERS.get(name)):
            return self._value(_parsed(formula), terms, dtype)
        match name:
            case "W" | "float" | "u64":
                return self._cast(terms[0], _CASTS.get(name, wide(dtype)))
            case "pick":
                kind, (x, y) = self._promoted(*terms[1:])
                return self.let(f"select({y}, {x}, {self._as(terms[0], 'bool').name})", kind)
            case "quotient" | "leftover":
                return self._division(name, *terms)
            case "nonzero":
                self.can_fault = True
                self.let(f"ensure({self._as(terms[0], 'bool').name})", "bool")
                return terms[0]
            case "wide_pow":
                x, y = (self._as(term, "f32").name for term in terms)
                is_odd = f"({self._as(terms[1], 'u32').name} & 1u) != 0u"
                return self.let(f"power_with_parity({x}, {y}, {is_odd})", "f32")
            case "infinity":
                return self.let("infinity()", "f32")
            case "position":
                return Term("item", "i32")
        return self.let(f"{name}_f32({', '.join(self._as(t, 'f32').name for t in terms)})", "f32")


def _suffix(kind: str) -> str:
    """Of the library's functions that are the same for signed and unsigned integers."""
    return wgsl_type(kind).lower()
