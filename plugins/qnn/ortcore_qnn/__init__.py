"""Qualcomm's NPU, through the QNN HTP library. See docs/qnn.md."""

from ortcore.plugin import Provider, hookimpl
from ortcore_qnn.provider import QnnProvider


@hookimpl
def ortcore_providers() -> list[type[Provider]]:
    return [QnnProvider]
