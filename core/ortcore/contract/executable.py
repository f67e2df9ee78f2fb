"""What `Provider.compile` returns, and what it is told about each call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol

from ortcore.contract.errors import Fail
from ortcore.contract.memory import Device
from ortcore.contract.types import Value

if TYPE_CHECKING:
    import onnx_ir as ir

EP_CONTEXT = ("com.microsoft", "EPContext")
PAYLOAD, CHECKSUM = "ep_cache_context", "ortcore_checksum"
# The attributes of an EPContext node that say where its payload is, not what it means.
STORAGE_ATTRIBUTES = frozenset({PAYLOAD, "embed_mode", "main_context", CHECKSUM})


class Executable(ABC):
    """A compiled partition. Calls may come from several threads at once.

    Tensors arrive aligned, in native byte order, with any strides, and perhaps read-only. They
    must not be written to, except as `RunContext.buffers` allows. Outputs may be views of inputs
    or weights, must have the types that the graph gives them, and must stay valid after later
    calls.
    """

    # Where each input must be. None means the provider's own device for all of them.
    input_devices: Sequence[Device] | None = None
    # What `explain()` should tell the user about how this partition is computed.
    notes: Sequence[str] = ()

    @abstractmethod
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        """Compute the outputs, or raise `Declined` to pass this call to later providers."""

    def settle(self) -> None:  # noqa: B027
        """Wait for work in the background, such as specialising. Called before a timing."""

    def stored(self) -> object | None:
        """What `Provider.restore` needs. The cache pickles it, and maps its large arrays."""
        return None

    def export(self) -> Compiled | None:
        """The compiled form, if the provider can save it and load it from an EPContext node."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the garbage collector would be slow to. No call is running."""


class OwnedOutputs(list[Value]):
    """What an executable may return to spare the core its checks before a caller gets them.

    Each is new and on the host, and shares memory with nothing. Arrays are contiguous and writable.
    """

    __slots__ = ()


class RunContext:
    """What an executable is told about one call. It may ignore all of it."""

    # Where the caller wants outputs, by name. The buffers are contiguous, writable and on the
    # provider's device. Each is one of the inputs, the very object, or overlaps no input and no
    # other buffer. An executable that fills one returns that object; the core copies the other
    # outputs. It must write to none unless each has its output's shape and type, and must not
    # raise `Declined` once it has changed an input.
    buffers: Mapping[str, Value] = MappingProxyType({})
    # The outputs that the next call gets back, each with the name of that input. No caller sees
    # them. So if that input is an array which this executable returned for that output, it may
    # write past the array's end and return a longer view. The elements of the input itself must
    # not change, apart from a batch's padding: they are the state if this call fails.
    carried: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, observer: Observer | None = None, config: Mapping[str, str] | None = None
    ) -> None:
        self.observer = observer
        self.config = config or {}
        # Another thread may set this to stop the call.
        self.terminate = False

    def stop_if_terminated(self) -> None:
        if self.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")


class Stoppable(Protocol):
    terminate: bool


class LinkedRun(RunContext):
    """A call that stops when `owner` says so. Concurrent calls may share one owner."""

    def __init__(self, owner: Stoppable, config: Mapping[str, str]) -> None:
        self._owner, self.observer, self.config = owner, None, config

    @classmethod
    def copy_of(cls, run: RunContext) -> RunContext:
        """A copy that may be changed. Concurrent calls may share `run` itself."""
        copy = cls(run, run.config)
        copy.observer, copy.buffers, copy.carried = run.observer, run.buffers, run.carried
        return copy

    @property
    def terminate(self) -> bool:
        return self._owner.terminate

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        self._owner.terminate = stop


@dataclass(frozen=True)
class Span:
    """A timed piece of work. Times are `time.perf_counter_ns()`."""

    category: str  # "node", "partition", "copy" or "compile"
    name: str
    provider: str
    start: int
    end: int
    op_type: str = ""
    # The values by name, where the reporter can see them. Valid only during `record`.
    inputs: Mapping[str, Value] = field(default_factory=dict)
    outputs: Mapping[str, Value] = field(default_factory=dict)


class Observer(Protocol):
    """Receives spans as they end, so a partition's nodes come before the partition."""

    def record(self, span: Span) -> None: ...


@dataclass(frozen=True)
class Compiled:
    """A provider's saved work for one partition, as an EPContext node carries it."""

    data: bytes
    # Further attributes of the node, which the provider reads back when it is offered the node.
    attributes: Mapping[str, str | int] = field(default_factory=dict)

    @classmethod
    def of(cls, node: ir.Node) -> Compiled | None:
        """What an EPContext node carries, `source` included; None for any other node."""
        if (node.domain, node.op_type) != EP_CONTEXT:
            return None
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        return cls(given[PAYLOAD], {k: v for k, v in given.items() if k not in STORAGE_ATTRIBUTES})
