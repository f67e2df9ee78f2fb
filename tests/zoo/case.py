"""What the zoo's tables, exporters and judge pass to each other."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    """One ONNX file: a model, exported in one way."""

    name: str
    exporter: str  # A module with `export(path, *arguments)`, which returns a list of samples.
    arguments: tuple
    sources: tuple[Path, ...]  # The code that decides what is exported.
    libraries: tuple[str, ...]  # The distributions that do.
    excluded: str = ""  # Why the model cannot be exported in this way.


@dataclass(frozen=True)
class Sample:
    """One call, and what it should return."""

    label: str
    feed: dict
    original: list  # The library's outputs in float64, with None for any that it does not have.
    peer: list | None = None  # ONNX Runtime's outputs, which the store adds.


@dataclass(frozen=True)
class Verdict:
    status: str
    detail: str = ""

    @property
    def failed(self):
        return self.status not in ("passed", "settled", "excluded")


def exclusion(name, reasons):
    """The reason whose regular expression matches a case's name, if any does."""
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, name)), "")
