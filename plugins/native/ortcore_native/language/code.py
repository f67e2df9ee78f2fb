"""The text of one LLVM function, as it is written."""

import itertools
from collections.abc import Sequence

from ortcore_native.target import Target

# Every function takes the address of its packed arguments, then this many integers.
PARAMETERS = 6


class Code:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._numbers = itertools.count()

    @property
    def instructions(self) -> int:
        return len(self._lines)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def stack_slot(self, kind: str, alignment: int) -> str:
        name = f"%{self.fresh()}"
        self._entry.append(f"{name} = alloca {kind}, align {alignment}")
        return name

    def call(self, function: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Call an intrinsic. Each argument is a type and a value."""
        self._declarations.add(
            f"declare {result} @{function}({', '.join(t for t, _ in arguments)})"
        )
        text = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result == "void":
            self.do(text)
            return ""
        return self.assign(text)

    def module(self, symbol: str) -> str:
        parameters = "".join(f", i64 %parameter{n}" for n in range(PARAMETERS))
        attributes = [
            "nounwind",
            # Or LLVM would turn loops into calls of the C library.
            '"no-builtins"',
            f'"tune-cpu"="{self.target.cpu}"',
            f'"min-legal-vector-width"="{8 * self.target.vector_bytes}"',
            f'"prefer-vector-width"="{8 * self.target.vector_bytes}"',
        ]
        head = f"define i64 @{symbol}(ptr %arguments{parameters}) {' '.join(attributes)} {{"
        body = [*self._entry, *self._lines, "ret i64 0"]
        return "\n".join([*sorted(self._declarations), head, *body, "}"])
