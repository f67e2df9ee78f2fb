"""From the arguments of InferenceSession to what an engine takes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ortcore.api.devices import get_ep_devices, providers_for_policy
from ortcore.api.environment import PROCESS
from ortcore.api.errors import BadProviders, ModelLoadCanceled
from ortcore.api.logs import logger_for
from ortcore.api.options import SessionOptions
from ortcore.api.session_cache import SessionCache
from ortcore.contract.cache import CACHE_ENTRY, BlobCache, default_cache
from ortcore.contract.lazy import import_onnx_ir
from ortcore.planning.discovery import has_registered_plugins
from ortcore.planning.selection import ProviderRequest, requests_from
from ortcore.planning.settings import ENABLE, FILE_PATH, Settings
from ortcore.runtime.observers.dump import FOLDER_ENTRY as DUMP_ENTRY
from ortcore.runtime.observers.trace import Profiler

if TYPE_CHECKING:
    from ortcore.graph.model import Model
    from ortcore.graph.source import Source

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

_MAX_SELECTIONS = 8


def read_arguments(
    source: Source, providers: Sequence[Any] | None, options: SessionOptions
) -> tuple[Model, list[ProviderRequest], Settings]:
    model = load_model(source, options)
    return model, requests_for(providers, None, options, model), settings_from(options)


def load_model(
    source: Source, options: SessionOptions, requests: Sequence[ProviderRequest] = ()
) -> Model:
    import_onnx_ir()
    from ortcore.graph.model import load
    from ortcore.graph.seeds import add_seeds

    stop_if_cancelled(options)
    model = load(
        source,
        folder=_folder(options._config),
        initializers={
            name: array.copy() if copied else array
            for name, (array, copied) in options._initializers.items()
        },
        files_in_memory=options._files,
        cache=_cache(source, options._config, requests),
    )
    if PROCESS.seed is not None:
        add_seeds(model.graph, PROCESS.seed)
    stop_if_cancelled(options)
    return model


def _cache(
    source: Source, config: Mapping[str, str], requests: Sequence[ProviderRequest]
) -> BlobCache | None:
    """A model given as bytes or by a pipe may have been decrypted, so it stays off the disk."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    folders = [*(request.options.get("cache_dir") for request in requests), config.get(CACHE_ENTRY)]
    named = (BlobCache(f) for f in folders if f and isinstance(f, str | os.PathLike))
    return next(named, None) or default_cache()


def session_cache(
    source: Source, options: SessionOptions, requests: Sequence[ProviderRequest]
) -> SessionCache | None:
    """None for a session that depends on more than its files and plain choices, or that watches or
    writes its graph."""
    config = options._config
    if (
        (cache := _cache(source, config, requests)) is None
        or any(request.kind for request in requests)
        or has_registered_plugins()
        or PROCESS.seed is not None
        or callable(options._selection)
        or any((options._operators, options._initializers, options._files))
        or any((options.enable_profiling, options.optimized_model_filepath))
        or any(config.get(entry) for entry in (ENABLE, DUMP_ENTRY))
    ):
        return None
    return SessionCache(cache, Path(cast(str, source)), requests, settings_from(options))


def _folder(config: Mapping[str, str]) -> Path | None:
    """Where the files of a model that is given as bytes lie."""
    if config.get(FOLDER_ENTRY):
        return Path(config[FOLDER_ENTRY])
    return Path(config[FILE_PATH]).parent if config.get(FILE_PATH) else None


def stop_if_cancelled(options: SessionOptions) -> None:
    if options._load_cancelled:
        raise ModelLoadCanceled("The load was canceled by set_load_cancellation_flag.")


def settings_from(options: SessionOptions, profiler: Profiler | None = None) -> Settings:
    shared = not options.use_per_session_threads
    return Settings(
        config=dict(options._config),
        threads=max(PROCESS.shared_threads if shared else options.intra_op_num_threads, 0),
        shared_threads=shared,
        profiler=profiler,
        operators=tuple(options._operators),
        log=logger_for(options.log_severity_level, options.logid),
        dimensions=dict(options._dimensions),
        denotations=dict(options._denotations),
    )


def requests_for(
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    options: SessionOptions,
    model: Model | None,
) -> list[ProviderRequest]:
    """Without the `model`, a selection callback is not asked."""
    if not providers:
        return requests_from([*options._providers.items(), *_selected(options, model)])
    if provider_options is None:
        return requests_from(providers)
    if isinstance(provider_options, Mapping) or len(providers) != len(provider_options):
        raise BadProviders("'provider_options' must be a list with a dict for each provider.")
    if any(isinstance(provider, tuple | list) for provider in providers):
        raise BadProviders("With 'provider_options', 'providers' must hold names alone.")
    return requests_from(list(zip(providers, provider_options)))


def _selected(options: SessionOptions, model: Model | None) -> Sequence[str]:
    selection = options._selection
    if selection is None:
        return ()
    if not callable(selection):
        return providers_for_policy(selection)
    if model is None:
        return ()
    metadata = dict(model.metadata.custom_metadata_map)
    return [d.ep_name for d in selection(get_ep_devices(), metadata, {}, _MAX_SELECTIONS)]
