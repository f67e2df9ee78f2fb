"""InferenceSession."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from ortcore.api import background
from ortcore.api.binding import IOBinding
from ortcore.api.devices import OrtDevice, OrtEpDevice, OrtMemoryInfo, ep_device, memory_info
from ortcore.api.errors import Misuse, Unsupported
from ortcore.api.metadata import ModelMetadata, NodeArg, OrtEpAssignedSubgraph, assignments
from ortcore.api.open_session import OpenSession
from ortcore.api.opening import load_model, requests_for, session_cache, stop_if_cancelled
from ortcore.api.options import RunOptions, SessionOptions
from ortcore.api.profiling import profile_for, timing
from ortcore.api.stored_options import apply_stored_options, reads_stored_options
from ortcore.api.values import OrtValue
from ortcore.contract.errors import EPFail, FallbackWarning, warn
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.text import multiline
from ortcore.contract.types import Value
from ortcore.planning.selection import CPU
from ortcore.runtime.report import Explanation
from ortcore.runtime.state import State

if TYPE_CHECKING:
    from ortcore.api.session_cache import CachedEngine
    from ortcore.graph.source import Source
    from ortcore.planning.opening import ModelEngine


class InferenceSession:
    """A model, ready to run from any number of threads.

    The private attributes have ONNX Runtime's names, because libraries read them.

    Args:
        path_or_bytes: a path, a serialized model or an `onnx.ModelProto`.
        providers: names or `(name, options)` pairs, most preferred first.
        provider_options: a dict for each name in `providers`.
        kwargs: `enable_fallback=0` is as `disable_fallback()`, and `read_config_from_model=1`
            applies the session options that the model stores. Others have no effect.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(
                f"sess_options must be a SessionOptions, not {type(sess_options).__name__}. "
                "Pass a list of providers as `providers=`."
            )
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._enable_fallback = int(kwargs.get("enable_fallback", 1)) == 1
        given = sess_options or SessionOptions()
        self._sess_options = options = copy.copy(given)
        profile = profile_for(options)
        requests = requests_for(providers, provider_options, options, None)
        stop_if_cancelled(given)
        is_configured = reads_stored_options(kwargs)
        cache = None if is_configured else session_cache(path_or_bytes, options, requests)
        if cache and (cached := cache.open()):
            self._bind_session(OpenSession(cached, requests, copy.copy(options), profile))
            return

        with timing(profile, "model_loading_uri" if is_path else "model_loading_array"):
            model = load_model(path_or_bytes, given, requests)
        if is_configured:
            apply_stored_options(model.metadata.custom_metadata_map, options)
            profile = (profile or profile_for(options)) if options.enable_profiling else None
        if callable(options._selection):
            requests = requests_for(providers, provider_options, options, model)
        self._bind_session(OpenSession(model, requests, copy.copy(options), profile))
        if self._sess.model().graph is not model.graph:
            from ortcore.graph.tensors import release_weights

            release_weights(model.graph)
        stop_if_cancelled(given)
        if cache:
            cache.store(cast("ModelEngine", self._engine), model.data_files)
        if options.optimized_model_filepath:
            from ortcore.api.optimized_model import write_optimized

            write_optimized(self._sess.engine.model, options)

    def _bind_session(self, opened: OpenSession) -> None:
        model, started = opened.engine.interface, opened.engine.selection.options
        self._sess = opened
        self._inputs_meta = [NodeArg(port) for port in model.inputs]
        self._outputs_meta = [NodeArg(port) for port in model.outputs]
        self._overridable_initializers = [NodeArg(port) for port in model.overridable]
        self._model_meta = model.metadata
        self._providers = list(started)
        self._provider_options = started

    @property
    def _engine(self) -> ModelEngine | CachedEngine:
        return self._sess.engine

    def __getstate__(self) -> dict[str, Any]:
        # `_sess` carries the model, with its initializers.
        return {**vars(self), "_model_bytes": None, "_sess_options": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._sess_options = copy.copy(self._sess.options)
        self._bind_session(self._sess)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. They are the caller's to keep and to change."""
        opened = self._sess
        try:
            return opened.run(output_names, input_feed, run_options)
        except EPFail as error:
            if not self._fall_back_to_cpu(opened, error):
                raise
        return self._sess.run(output_names, input_feed, run_options)

    def _fall_back_to_cpu(self, failed: OpenSession, error: EPFail) -> bool:
        with failed.changing:
            if failed is not self._sess:  # Another thread has replaced the providers.
                return True
            names = [request.name for request in failed.requests]
            if not self._enable_fallback or names in ([], [CPU]) or failed.engine.settings.strict:
                return False
            warn(multiline(error, f"The session moves from {names} to {CPU}."), FallbackWarning)
            self._bind_session(failed.with_providers([]))
            return True

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, then call `callback(outputs, user_data, error)` there.

        `error` is "" on success. The input arrays must not change until then.
        """
        opened, feed = self._sess, dict(input_feed)
        opened.engine.checker.check_required(feed)
        run = functools.partial(opened.run, copy.copy(output_names), feed, run_options)
        background.submit(run, callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs come to the CPU; `run_with_iobinding` can leave them on a device."""
        outputs = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return self._sess.as_ort_values(output_names, outputs)

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Fills an empty `fetches` with new values on `fetch_devices`, or writes into its own."""
        targets: Sequence[OrtValue | OrtDevice] = fetches or fetch_devices
        if len(feed_names) != len(feeds) or len(fetch_names) != len(targets):
            raise Misuse("Each feed name needs a value, and each fetch name a value or a device.")
        binding = IOBinding(self)
        for name, value in zip(feed_names, feeds):
            binding.bind_ortvalue_input(name, value)
        for name, target in zip(fetch_names, targets):
            if isinstance(target, OrtValue):
                binding.bind_ortvalue_output(name, target)
            else:
                binding.bind_output(name, target._device.kind, target.device_id())
        binding._run(run_options)
        fetches[:] = [binding._results[name] for name in fetch_names]

    def stateful(self, carry: Mapping[str, str]) -> State:
        """Calls in which these outputs come back as those inputs, staying on their device."""
        return _SessionState(self, carry)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ValueError("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._model_meta)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._sess.engine.selection.options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._sess.engine.selection.options)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Calls in progress end on the old providers. If this fails, the old ones stay."""
        with self._sess.changing:
            old = self._sess
            requests = requests_for(providers, provider_options, old.options, old.model())
            self._bind_session(old.with_providers(requests))

    def disable_fallback(self) -> None:
        """Raise EPFail if a device fails during `run`, instead of moving to the CPU."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def explain(self) -> Explanation:
        """What runs where, and why each provider declined what it did."""
        return self._sess.explain()

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        opened = self._sess  # It keeps the engine open, should the providers change meanwhile.
        return assignments(opened.engine)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Always the host's memory, where `run` takes its inputs."""
        return [memory_info(HOST) for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Always the host's memory, where `run` leaves its outputs."""
        return [memory_info(HOST) for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[OrtEpDevice | None]:
        """For each input, the first provider that reads it."""
        parts = reversed(self.explain().partitions)
        readers = {name: part.provider for part in parts for name in part.inputs}
        return [
            ep_device(readers[arg.name]) if arg.name in readers else None
            for arg in self._inputs_meta
        ]

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Providers see these in every later call, as they do the entries of RunOptions."""
        with self._sess.changing:
            self._sess.run_config = {**self._sess.run_config, **options}

    def end_profiling(self) -> str:
        """The profile's path, or "" if the session was not profiling."""
        return self._sess.profile.end() if self._sess.profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.profile.profiler.origin if self._sess.profile else 0

    def get_tuning_results(self) -> list[Any]:
        """Empty: no provider uses ONNX Runtime's tunable operators."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise Unsupported("No provider uses ONNX Runtime's tuning results.")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Accepted. A provider that captures graphs bounds and releases them itself."""


class _SessionState(State):
    def __init__(self, session: InferenceSession, carry: Mapping[str, str]) -> None:
        super().__init__(session._engine.interface, carry)
        self._session = session
        # The providers that hold the carried values stay open, even if the session drops them.
        self._holder = session._sess

    def close(self) -> None:
        super().close()
        vars(self).update(_session=None, _holder=None)

    def _transfers(self) -> Transfers:
        return self._session._engine.transfers

    def _execute(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> tuple[Sequence[Value], Sequence[Value], Transfers]:
        opened = self._session._sess
        run = opened.run_context(run_options)
        run.carried = self.carry
        try:
            inputs, outputs = opened.engine.execute(names, feed, run)
        except EPFail as error:
            if not self._session._fall_back_to_cpu(opened, error):
                raise
            return self._execute(names, feed, run_options)
        self._holder = opened
        return inputs, outputs, opened.engine.transfers
