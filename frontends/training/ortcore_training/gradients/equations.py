"""Einsum's equations."""

import string
from collections.abc import Iterator, Sequence


def unused_letters(equation: str) -> Iterator[str]:
    return (letter for letter in string.ascii_letters if letter not in equation)


def explicit_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(unused_letters(equation))[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    return terms, result.replace("...", spare)
