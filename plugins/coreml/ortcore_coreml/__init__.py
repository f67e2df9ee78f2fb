"""Apple's Core ML, through ML Programs that coremltools writes. See docs/coreml.md."""

from ortcore.plugin import Provider, hookimpl
from ortcore_coreml.provider import CoreMLProvider


@hookimpl
def ortcore_providers() -> list[type[Provider]]:
    return [CoreMLProvider]
