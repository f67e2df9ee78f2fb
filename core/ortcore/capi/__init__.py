"""The paths under `onnxruntime.capi` that programs import from, under ortcore's name too."""

from ortcore.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
