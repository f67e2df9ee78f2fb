"""Writing a session's model to `optimized_model_filepath`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ortcore.api.enums import GraphOptimizationLevel
from ortcore.api.errors import Misuse, Unsupported
from ortcore.api.options import SessionOptions
from ortcore.graph.model import Model
from ortcore.graph.saved_model import write_model
from ortcore.graph.tidying import tidied

_FILE_ENTRY = "session.optimized_model_external_initializers_file_name"
_SIZE_ENTRY = "session.optimized_model_external_initializers_min_size_in_bytes"


def write_optimized(model: Model, options: SessionOptions) -> None:
    path, config = Path(options.optimized_model_filepath), options._config
    if path.suffix == ".ort" or config.get("session.save_model_format") == "ORT":
        raise Unsupported(f"Cannot write {str(path)!r}: ortcore writes ONNX, not .ort files.")
    if options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
        model = replace(model, graph=tidied(model.graph))
    if not (name := config.get(_FILE_ENTRY)):
        write_model(model, (), path)
        return
    location = Path(name)
    if location.anchor or ".." in location.parts or location in (Path(path.name), Path()):
        raise Misuse(f"{_FILE_ENTRY} is {name!r}, but must name another file in the same folder.")
    inline_bytes = _least_external_bytes(config) - 1
    write_model(model, (), path, weights_file=location.as_posix(), inline_bytes=inline_bytes)


def _least_external_bytes(config: Mapping[str, str]) -> int:
    if not (text := config.get(_SIZE_ENTRY, "1024")).isdecimal():
        raise Misuse(f"{_SIZE_ENTRY} is {text!r}, but must be a whole number.")
    return int(text)
