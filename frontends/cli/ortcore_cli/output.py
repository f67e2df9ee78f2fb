"""Printing results."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ortcore.frontend import format_table, multiline


def print_lines(*lines: object) -> None:
    """Commands print all their text with this, which keeps a model's names harmless."""
    print(multiline(*lines))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(format_table(header, rows))
