"""The contract between the core and a provider: `claim`, then `compile`."""

import enum
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import onnx_ir as ir

from ortcore.contract.errors import Fail
from ortcore.contract.memory import Device, Memory, Value
from ortcore.contract.options import ProviderOptions
from ortcore.graph.ep_context import PAYLOAD, STORAGE_ATTRIBUTES, is_context
from ortcore.graph.nodes import attributes
from ortcore.graph.simplify import Simplifier

CONTRACT_VERSION = 1


class Claim:
    """One node that a provider will run, or several that must stay in one partition."""

    def __init__(self, *nodes: ir.Node) -> None:
        self.nodes = nodes


@dataclass(frozen=True)
class Refusal:
    """Why a provider will not run a node.

    `code` groups refusals in reports: "operator", "version", "type", "attribute", "shape",
    "inexact" or a word of the provider's own. `detail` is for people.
    """

    node: ir.Node
    code: str
    detail: str


class Needs(enum.Enum):
    """What a provider must know about a partition's inputs before it can compile it.

    Where the model does not say, the core waits for a call, specialises the partition to that
    call, and offers it to `claim` again. With SHAPES, small inputs that decide shapes (the
    target of a Reshape, say) become constants too.
    """

    NOTHING = enum.auto()
    RANKS = enum.auto()
    SHAPES = enum.auto()


@dataclass(frozen=True)
class Partition:
    """Claimed nodes as a closed graph: the provider's own copy, which it may rewrite.

    The executable takes `graph.inputs` and returns `graph.outputs`, in order. Every input is
    read by a node, every output is computed by one, and none repeats. Weights are read-only
    initializers that share the model's memory.
    """

    graph: ir.Graph
    name: str


@dataclass(frozen=True)
class Context:
    """What a provider may know of its session."""

    # `simplify(graph, shapes, values, expand=)` copies a graph with those inputs fixed, shapes
    # inferred, constants folded, and chosen operators replaced by their function definitions.
    simplify: Simplifier
    # The user's limit on threads within an operator; 0 leaves the choice to the provider.
    threads: int = 0
    # The user wants all sessions of the process to share one thread pool.
    shared_threads: bool = False
    # Two providers take turns on one device, so idle threads of one would slow the other.
    shares_device: bool = False
    # No fallback will be used: a refusal or a declined call is an error.
    strict: bool = False
    # Runs may carry an observer, so compile with whatever per-node timing needs.
    profiling: bool = False
    # The session's config entries.
    config: Mapping[str, str] = field(default_factory=dict)
    model_path: Path | None = None
    log: logging.Logger = field(default_factory=lambda: logging.getLogger("ortcore"))
    # The graph is, or is cut from, the body of an If, Loop or Scan.
    in_body: bool = False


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


class RunContext:
    """The state of one call."""

    __slots__ = ("config", "observer", "terminate")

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

    __slots__ = ("_owner",)

    def __init__(
        self, owner: Stoppable, observer: Observer | None, config: Mapping[str, str]
    ) -> None:
        self._owner, self.observer, self.config = owner, observer, config

    @property
    def terminate(self) -> bool:
        return self._owner.terminate

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        self._owner.terminate = stop


@dataclass(frozen=True)
class Compiled:
    """A provider's saved work for one partition, as an EPContext node carries it."""

    data: bytes
    # Further attributes of the node, which the provider reads back when it is offered the node.
    attributes: Mapping[str, str | int] = field(default_factory=dict)

    @classmethod
    def of(cls, node: ir.Node) -> "Compiled | None":
        """What an EPContext node carries, `source` included; None for any other node."""
        if not is_context(node):
            return None
        given = attributes(node)
        return cls(given[PAYLOAD], {k: v for k, v in given.items() if k not in STORAGE_ATTRIBUTES})


@dataclass(frozen=True)
class Saved:
    """What `Provider.save` wrote, and what the user should know of it."""

    files: Sequence[Path] = ()
    notes: Sequence[str] = ()


class Executable(ABC):
    """A compiled partition. Calls may come from several threads at once.

    Tensors arrive aligned, in native byte order, with any strides, and perhaps read-only. They
    must not be written to. Outputs may be views of inputs or weights, must have the types that
    the graph gives them, and must stay valid after later calls.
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

    def export(self) -> Compiled | None:
        """The compiled form, if the provider can save it and load it from an EPContext node."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the garbage collector would be slow to. No call is running."""


class Provider(ABC):
    """A way to run nodes. One instance serves one session.

    The constructor raises `InvalidArgument` for options that cannot work, which stops the
    session, and `EPFail` if the device will not start, which only warns.
    """

    name: ClassVar[str]
    Options: ClassVar[type[ProviderOptions]] = ProviderOptions
    contract_version: ClassVar[int] = CONTRACT_VERSION
    # Set to volunteer for CPUExecutionProvider with default options. Lower ranks are asked first.
    cpu_chain_rank: ClassVar[int | None] = None
    # Set by the one KernelProvider that runs everything: it ends the chain and folds constants.
    last_resort: ClassVar[bool] = False

    # An option that says where the vendor's library is. If it is set, `unavailable` is not asked.
    library_option: ClassVar[str | None] = None

    # Whether executables still work in a forked child. Threads and device contexts do not.
    fork_safe: ClassVar[bool] = False
    # "CPU", "GPU" or "NPU": the default device's kind, for `get_device` and `get_ep_devices`.
    hardware: ClassVar[str] = "CPU"

    needs: Needs = Needs.NOTHING
    # The most variants of one partition to keep, where `needs` calls for them.
    max_variants: int = 8
    # Larger partitions are cut, for a compiler whose time grows faster than the graph.
    max_partition_nodes: int | None = None
    # The hardware, as reports name it.
    device: str = "CPU"
    # None for a provider that takes and returns NumPy arrays.
    memory: Memory | None = None

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def unavailable(cls) -> str | None:
        """Why this provider cannot run here and how to fix that, or None if it can."""
        return None

    @classmethod
    def cannot_compile(cls) -> str | None:
        """As `unavailable`, for claiming and saving only: a build machine may lack the device."""
        return cls.unavailable()

    @classmethod
    def unlisted(cls) -> str | None:
        """Why programs that take every available provider should not get this one."""
        return None

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        """JSON-ready facts for `ortcore providers`, such as "version" and "devices"."""
        return {}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        """The domain and name of each operator that it may claim, for tables of coverage."""
        return ()

    @classmethod
    def tunings(cls) -> Sequence[Mapping[str, Any]]:
        """Option dicts that `tune` should try on this machine, besides the defaults.

        One that is fast but too inexact is refined through `Options.mixed_precision`.
        """
        return ()

    @classmethod
    def memory_for(cls, device: Device) -> Memory | None:
        """The memory of `device` if it is this provider's kind, for values outside a session."""
        return None

    def anticipate(self, context: Context) -> None:  # noqa: B027
        """Start in a thread any slow work that needs no graph, while the core prepares that.

        Called once before the first claim, and only in a session that will compile.
        """

    @abstractmethod
    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        """Answer for each node in `free`, without changing `graph`.

        Any subset of the claims may end up as a partition. Claiming If, Loop or Scan takes the
        bodies too; if no provider does, the core runs the node and offers each body as a graph.
        """

    @abstractmethod
    def compile(self, part: Partition, context: Context) -> Executable:
        """Build the partition, or raise `CompileError` to pass it to later providers."""

    def worthwhile(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether `nodes` repay a hand-over. Asked only within the CPUExecutionProvider chain."""
        return True

    def save(self, part: Partition, context: Context, folder: Path) -> Saved:
        """Write the partition in the vendor's own format for `ortcore compile`, if it has one."""
        return Saved()

    def close(self) -> None:  # noqa: B027
        """Release the device. The session's executables are closed already."""
