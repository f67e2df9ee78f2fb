"""The numbers in a CSV file's cells. One that could be read in two ways is not read."""

import contextlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import pyarrow.csv

from ortcore_cluster.jobs.columns import BadCell

_DECIMAL_COMMA = re.compile(r"\s*[+-]?\d*,\d+([eE][+-]?\d+)?\s*")
# Thousands, or else three decimals.
_GROUPED = {mark: re.compile(rf"\s*[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*") for mark in ",."}
_NUMBER = re.compile(r"[+-]?(?:(\d+)|(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?|inf|infinity)", re.I)


def shows_decimal_comma(cells: Iterable[str | None], separator: str) -> bool:
    """Spreadsheets separate with semicolons where a comma is the decimal mark."""
    return any(
        _DECIMAL_COMMA.fullmatch(cell) and (separator == ";" or not _GROUPED[","].fullmatch(cell))
        for cell in cells
        if cell and "," in cell
    )


class Numbers:
    def __init__(self, *, decimal_comma: bool) -> None:
        self._ambiguous = _GROUPED["." if decimal_comma else ","]
        self._words: dict[str, Any] = {"true": True, "false": False}
        self._words |= {word.lower(): math.nan for word in pyarrow.csv.ConvertOptions().null_values}

    def parse(self, cell: str | None) -> Any:
        """A number or a list of them. Other text stays, for the model's input to refuse."""
        text = (cell or "").strip()
        with contextlib.suppress(ValueError, RecursionError):
            if number := _NUMBER.fullmatch(text):
                if number[1]:
                    return int(text)
                if self._ambiguous.fullmatch(text):
                    return BadCell(
                        f"has {text!r}, which may be thousands or a decimal fraction. Save the "
                        "file without thousands separators"
                    )
                return float(text.replace(",", "."))
            if text.startswith("["):
                return json.loads(text)
        return self._words.get(text.lower(), cell)
