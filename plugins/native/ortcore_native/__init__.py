"""The native plugin: a compiler for the CPU that emits LLVM IR. See docs/native.md."""

from ortcore.plugin import Provider, hookimpl
from ortcore_native.provider import NativeProvider


@hookimpl
def ortcore_providers() -> list[type[Provider]]:
    return [NativeProvider]
