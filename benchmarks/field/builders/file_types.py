"""Magika, which tells a file's type from its bytes."""

from benchmarks.field.builders.sources import from_wheel


def magika(out, have):
    from_wheel("magika", "magika/models/standard_v3_3/model.onnx", out / "magika.onnx")


RECIPES = {magika: ["magika.onnx"]}
