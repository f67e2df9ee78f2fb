"""ModelCompiler: ONNX Runtime's way to write an EPContext model without keeping a session."""

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortcore.api.enums import GraphOptimizationLevel, OrtCompileApiFlags
from ortcore.api.errors import Misuse, Unsupported
from ortcore.api.opening import read_arguments
from ortcore.api.options import SessionOptions
from ortcore.contract.errors import Fail, warn
from ortcore.planning.settings import ENABLE

_NO_CALLBACKS = "EPContext data and weights go into the model or into files beside it."


class ModelCompiler:
    """Compiles for the providers that were added to `sess_options`.

    Weights that stay outside the compiled partitions go to a file of their own when they are
    large, whatever the two `external_initializers` arguments say.
    """

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: str | os.PathLike[str] | bytes,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_DISABLE_ALL,
        get_initializer_location_func: object = None,
    ) -> None:
        if get_initializer_location_func is not None:
            raise Unsupported(_NO_CALLBACKS)
        self._options = copy.copy(sess_options)
        self._options._config.pop(ENABLE, None)
        self._source = input_model_path_or_bytes
        self._embed = embed_compiled_data_into_model
        self._flags = flags

    def compile_to_file(self, output_model_path: str | None = None) -> None:
        """By default the output is NAME_ctx.onnx, beside NAME.onnx."""
        if output_model_path:
            path = Path(output_model_path)
        elif isinstance(self._source, bytes):
            raise Misuse("A model given as bytes needs an output path.")
        else:
            source = Path(self._source)
            path = source.with_stem(f"{source.stem}_ctx").with_suffix(".onnx")
        if self._flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS and path.exists():
            raise Fail(f"The compiled model {str(path)!r} exists already.")
        self._write(path, self._embed)

    def compile_to_bytes(self) -> bytes:
        """The model, with the compiled data always embedded."""
        with tempfile.TemporaryDirectory() as folder:
            path, *side_files = self._write(Path(folder, "model.onnx"), embed=True)
            if side_files:
                raise Fail("The model's weights need a file of their own: use compile_to_file.")
            return path.read_bytes()

    def compile_to_stream(self, write_function: Callable[[bytes], None]) -> None:
        write_function(self.compile_to_bytes())

    def set_ep_context_binary_information(
        self, output_directory: str | os.PathLike[str], model_name: str
    ) -> None:
        raise Unsupported(_NO_CALLBACKS)

    def set_ep_context_data_write_func(self, write_func: object) -> None:
        raise Unsupported(_NO_CALLBACKS)

    def clear_ep_context_data_write_func(self) -> None:
        """Accepted. No function can have been set."""

    def _write(self, path: Path, embed: bool) -> list[Path]:
        from ortcore.graph.saved_model import write_model
        from ortcore.planning.opening import ModelEngine
        from ortcore.planning.saved_model import export_partitions

        model, requests, settings = read_arguments(self._source, None, self._options)
        engine = ModelEngine(model, requests, replace(settings, saving=True))
        try:
            exported = export_partitions(engine.model, engine.program)
            if not exported.saved:
                problem = " ".join(["No nodes were compiled.", *dict.fromkeys(exported.left)])
                if self._flags & OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED:
                    raise Fail(problem)
                warn(problem)
            return write_model(engine.model, exported.saved, path, embed=embed)
        finally:
            engine.close()
