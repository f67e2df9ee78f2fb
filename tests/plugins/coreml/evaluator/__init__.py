"""Computes a saved .mlpackage with NumPy, as MIL's definitions of its operations say.

It reads the files themselves, and shares no code with the plugin or with coremltools' value
inference. It is strict: whatever a definition forbids or leaves open raises `Violation`.
"""

from tests.plugins.coreml.evaluator import layers, movement, numbers  # noqa: F401
from tests.plugins.coreml.evaluator.package import Package
from tests.plugins.coreml.evaluator.rules import Violation

__all__ = ["Package", "Violation"]
