"""Rewrites of a partition's graph that reach OpenVINO's fastest kernels."""

import onnx_ir as ir

from ortcore_openvino.options import OpenVINOOptions


def rewrite(graph: ir.Graph, options: OpenVINOOptions, *, careful: bool) -> list[str]:
    return []
