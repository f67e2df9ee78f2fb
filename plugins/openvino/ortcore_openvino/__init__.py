"""The OpenVINO plugin: compiles whole partitions for CPUs and for Intel's GPUs and NPUs."""

from collections.abc import Iterable

from ortcore.plugin import Provider, hookimpl
from ortcore_openvino.provider import OpenVINOProvider


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [OpenVINOProvider]
