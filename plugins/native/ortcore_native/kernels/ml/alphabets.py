"""Which characters make up a token, from a Tokenizer's RE2 patterns, and how their case changes."""

import re
import string
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, Unsupported

_POINTS = sys.maxunicode + 1
# RE2's, which are ASCII.
_CLASSES = {"d": string.digits, "w": string.ascii_letters + string.digits + "_", "s": " \t\n\f\r"}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v"}

_ESCAPED = r"\\[tnrfv!-/:-@\[-`{-~]"
_SINGLE = rf"(?:{_ESCAPED}|[^\\\[\]-])"
_ITEM = rf"\\[dwsDWS]|{_SINGLE}(?:-{_SINGLE})?"
_CLASS = rf"\\[dwsDWS]|{_ESCAPED}|\[\^?+(?:{_ITEM})++-?\]|[^\\\[\](){{}}.*+?|^$]"
# A class, perhaps twice, then "+" or "{n,}", perhaps between word boundaries.
_REPEAT = r"(?:\+|\{(?P<least>[1-9]\d?),\})"
_RUN = rf"(?P<edge>(?:\\b)?)(?P<set>{_CLASS})(?P<again>(?P=set))?{_REPEAT}(?P=edge)"
_BLOCK = 256


class Splitting(NamedTuple):
    # For each code point, whether it belongs in a token.
    members: Array
    shortest: int
    is_by_character: bool = False


def every_character() -> Array:
    return np.ones(_POINTS, bool)


def _point(single: str) -> int:
    return ord(_CONTROLS.get(single[1], single[1]) if len(single) == 2 else single)


def _members(pattern: str) -> Array:
    """Of a pattern that `_CLASS` matches."""
    members = np.zeros(_POINTS, bool)
    is_negated = pattern.startswith("[^")
    listed = pattern[1 + is_negated : -1] if pattern[0] == "[" else pattern
    for item in re.findall(f"{_ITEM}|-", listed):
        if item[0] == "\\" and item[1].lower() in _CLASSES:
            named = np.zeros(_POINTS, bool)
            named[list(_CLASSES[item[1].lower()].encode())] = True
            members |= ~named if item[1].isupper() else named
            continue
        bounds = [_point(single) for single in re.findall(_SINGLE, item) or [item]]
        if bounds[0] > bounds[-1]:
            raise Unsupported(f"the range {item!r} is backward")
        members[bounds[0] : bounds[-1] + 1] = True
    return ~members if is_negated else members


def splitting(tokenexp: str, separators: Sequence[str], mincharnum: int) -> Splitting:
    """Raises `Unsupported` unless the tokens are characters, or runs of a class of them."""
    if mincharnum < 1:
        raise Unsupported("mincharnum is not positive")
    if tokenexp == "." or tuple(separators) == ("",):
        if mincharnum > 1:
            raise Unsupported("mincharnum must be 1 when each character is a token")
        return Splitting(every_character(), 1, is_by_character=True)
    if tokenexp:
        run = re.fullmatch(_RUN, tokenexp)
        members = _members(run["set"]) if run else None
        if not run or members is None or (run["edge"] and (members != _members(r"\w")).any()):
            raise Unsupported(f"the pattern {tokenexp!r} is not a run of one class of characters")
        return Splitting(members, max(int(run["least"] or 1) + bool(run["again"]), mincharnum))
    if not separators:
        raise Unsupported("it has neither separators nor a pattern")
    members = every_character()
    for separator in separators:
        if not (found := re.fullmatch(rf"({_CLASS})\+?", separator)):
            raise Unsupported(f"the separator {separator!r} is not one class of characters")
        members &= ~_members(found[1])
    return Splitting(members, mincharnum)


def changed_case(letter: str, action: str) -> str:
    """Unicode's simple case mapping, letter for letter as a C locale does it: ß stays ß."""
    if action == "UPPER":
        return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)
    return letter.lower()[0] if action == "LOWER" else letter


def alphabet(members: Array, action: str) -> Array:
    """The table that `kernels/ml/text.py` reads, for text whose case changes before it is split."""
    entries = members.astype(np.int32)
    # No later plane has letters with a case.
    points = np.arange(2**17 if action != "NONE" else 0, dtype="<u4")
    letters = points.tobytes().decode("utf-32-le", "surrogatepass")
    for start in range(0, len(letters), _BLOCK):
        block = letters[start : start + _BLOCK]
        if block.lower() != block.upper():
            for point in map(ord, block):
                changed = ord(changed_case(chr(point), action))
                entries[point] = 2 * (changed - point) + members[changed]
    differing = np.flatnonzero(entries != entries[-1])
    return entries[: max(differing.max(initial=0) + 2, 128)].copy()
