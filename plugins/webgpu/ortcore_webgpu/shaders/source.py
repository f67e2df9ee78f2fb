"""A complete shader: its files, the host's definitions, and what those use of the library.

WGSL has no includes or macros. So every file is read as a set of named declarations, of which a
later one replaces an earlier one, and the shader is those that its entry point leads to.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import NamedTuple

from ortcore_webgpu.shaders.storage import Binding, accessors

_COMMENT = re.compile(r"[ \t]*//.*")
# A declaration starts at the margin, with any attributes.
_DECLARATION = re.compile(
    r"^(?:@\w+(?:\(\w+\))?\s+)*(?:fn|const|alias|struct|var<.*?>) (\w+)", re.M
)
_NAME = re.compile(r"(?<![.\w])[A-Za-z_]\w*")
_LIBRARY = "floats halves exponentials circular integers dispatch lanes window"


class Features(NamedTuple):
    float16: bool
    int64: bool
    subgroups: bool


class Shader(NamedTuple):
    """All that decides a pipeline. It has no size of a tensor, and no text of a model."""

    files: tuple[str, ...]
    features: Features
    tensors: tuple[Binding, ...]
    # The names and WGSL types of the parameters.
    fields: tuple[tuple[str, str], ...]
    definitions: tuple[str, ...]
    can_fault: bool

    @property
    def bindings(self) -> list[bool]:
        """For each storage binding, whether it is written."""
        written = [tensor.is_written for tensor in self.tensors if tensor.dtype is not None]
        return written + [True] * self.can_fault

    def text(self) -> str:
        known = dict(_library(self.features))
        for name in self.files:
            known |= _file(name)
        known |= _declarations("\n".join([*self._interface(), *self.definitions]))
        used, pending = {}, ["entry"]
        while pending:
            name = pending.pop()
            if name in known and name not in used:
                used[name] = known[name]
                pending += _NAME.findall(known[name])
        body = "\n".join(used.values())
        return "enable f16;\n" * ("<f16>" in body) + body

    def _interface(self) -> Iterator[str]:
        yield f"struct Parameters {{ {', '.join(f'{n}: {kind}' for n, kind in self.fields)} }}"
        yield "@group(0) @binding(0) var<uniform> p: Parameters;"
        slot = 1
        for tensor in self.tensors:
            yield from accessors(tensor, slot, has_float16=self.features.float16)
            slot += tensor.dtype is not None
        if self.can_fault:
            storage = "var<storage, read_write> fault_data: array<atomic<u32>>;"
            yield f"@group(0) @binding({slot}) {storage}"


def _declarations(text: str) -> dict[str, str]:
    text = _COMMENT.sub("", text)
    found = list(_DECLARATION.finditer(text))
    ends = [*(match.start() for match in found[1:]), len(text)]
    return {match[1]: text[match.start() : end].strip() for match, end in zip(found, ends)}


@functools.cache
def _file(name: str) -> Mapping[str, str]:
    folder = resources.files("ortcore_webgpu.shaders")
    return _declarations(folder.joinpath(f"{name}.wgsl").read_text("utf-8"))


@functools.cache
def _library(features: Features) -> Mapping[str, str]:
    names = [f"library/{name}" for name in _LIBRARY.split()]
    for name, has in (("int64", features.int64), ("subgroups", features.subgroups)):
        names.append(f"features/{name}" if has else f"features/without_{name}")
    return {key: text for name in names for key, text in _file(name).items()}
