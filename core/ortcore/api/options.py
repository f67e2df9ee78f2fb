"""SessionOptions and RunOptions."""

import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ortcore.api.devices import OrtEpDevice
from ortcore.api.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)
from ortcore.api.errors import Misuse, Unsupported
from ortcore.api.logs import DEFAULT_SEVERITY
from ortcore.api.values import OrtValue
from ortcore.contract.operators import Operator, as_operator
from ortcore.contract.types import Array

SelectionDelegate = Callable[
    [Sequence[OrtEpDevice], Mapping[str, str], Mapping[str, str], int], Sequence[OrtEpDevice]
]


class _Options:
    """A wrong name or type fails where it is assigned. Subclasses are dataclasses with slots."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        known = getattr(self, "__dataclass_fields__", {}).get(name)
        if known and not name.startswith("_"):
            try:
                value = _converted(value, known.type)
            except (TypeError, ValueError):
                raise TypeError(f"{name} must be {known.type.__name__}, not {value!r}.") from None
        object.__setattr__(self, name, value)


def _converted(value: Any, kind: Any) -> Any:
    if kind is str:
        return os.fsdecode(value)
    if kind is bool and not isinstance(value, str):
        return bool(value)
    return kind(operator.index(value))


def _add_entry(config: dict[str, str], key: str, value: str) -> None:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"A config entry's key and value must be str, not {key!r} and {value!r}.")
    if not key:
        raise Misuse("Config key is empty.")
    config[key] = value


def _entry(config: Mapping[str, str], key: str, owner: str) -> str:
    if key not in config:
        raise Misuse(f"{owner} does not have configuration with key: {key}")
    return config[key]


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    """docs/api.md says which of these take effect. The others are kept and read back."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    log_severity_level: int = DEFAULT_SEVERITY
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False

    _config: dict[str, str] = field(default_factory=dict, repr=False)
    _dimensions: dict[str, int] = field(default_factory=dict, repr=False)
    _denotations: dict[str, int] = field(default_factory=dict, repr=False)
    # Each array, and whether a session takes a copy of it.
    _initializers: dict[str, tuple[Array, bool]] = field(default_factory=dict, repr=False)
    _files: dict[str, Any] = field(default_factory=dict, repr=False)
    _providers: dict[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    _operators: list[Operator] = field(default_factory=list, repr=False)
    _selection: OrtExecutionProviderDevicePolicy | SelectionDelegate | None = field(
        default=None, repr=False
    )
    _load_cancelled: bool = field(default=False, repr=False)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        for name in (*(f.name for f in fields(self)), *getattr(self, "__dict__", ())):
            value = getattr(self, name)
            setattr(twin, name, copy.copy(value) if isinstance(value, dict | list) else value)
        return twin

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._config, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = _dimension(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denotations[denotation.lower()] = _dimension(denotation, size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use `value` for the model's initializer `name`. Sessions share it, so do not write it."""
        self._add_initializer(name, value, copied=False)

    def _add_initializer(self, name: str, value: OrtValue, *, copied: bool) -> None:
        if not isinstance(value, OrtValue):
            raise Misuse(f"Initializer {name!r} must be an OrtValue, not {type(value).__name__}.")
        if name in self._initializers:
            raise Misuse(f"An OrtValue for the name {name!r} has already been added.")
        self._initializers[name] = value.numpy(), copied

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """As `add_initializer`, but each session copies the values when it opens."""
        if len(names) != len(values):
            raise Misuse(f"There are {len(names)} names for {len(values)} initializers.")
        for name, value in zip(names, values):
            self._add_initializer(name, value, copied=True)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Use these buffers for the external data files with these names."""
        if not len(names) == len(buffers) == len(lengths):
            raise Misuse("There must be as many names as buffers and lengths.")
        for name, buffer, length in zip(names, buffers, lengths):
            self._files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        """Add to the providers of a session that is given no `providers` list."""
        self._providers[name] = dict(options)

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, Any]
    ) -> None:
        names = {device.ep_name for device in devices}
        if len(names) != 1:
            raise Misuse(f"The devices must belong to one provider, not {sorted(names)}.")
        self.add_provider(names.pop(), options)

    def has_providers(self) -> bool:
        return bool(self._providers) or self._selection is not None

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        self._selection = OrtExecutionProviderDevicePolicy(policy)

    def set_provider_selection_policy_delegate(self, delegate: SelectionDelegate) -> None:
        self._selection = delegate

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """Stop the loads that use these options, when their current step ends."""
        self._load_cancelled = bool(cancel)

    def register_custom_op(self, *functions: Callable[..., Any]) -> None:
        """Give sessions the operators that `ortcore.custom_op` made of these functions."""
        self._operators += map(as_operator, functions)

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(
            f"{path!r} is built against ONNX Runtime's C interface, which ortcore does not have. "
            "Write the operator in Python, with ortcore.custom_op and register_custom_op."
        )

    def set_ep_context_data_read_func(self, read_func: object, max_data_size: int) -> None:
        raise Unsupported("EPContext data is read from the model or from files beside it.")

    def clear_ep_context_data_read_func(self) -> None:
        """Accepted. No function can have been set."""


def _dimension(name: str, size: int) -> int:
    if operator.index(size) < 0:
        raise Misuse(f"Dimension {name!r} cannot have the size {size}.")
    return operator.index(size)


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    # Set from any thread to stop the runs that use these options, and clear to use them again.
    terminate: bool = False
    log_severity_level: int = DEFAULT_SEVERITY
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _config: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._config, key, "RunOptions")

    def add_active_adapter(self, adapter: object) -> None:
        raise Unsupported("ortcore has no LoraAdapter: feed the adapter's weights as inputs.")
