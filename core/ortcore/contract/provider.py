"""The contract between the core and a provider: `claim`, then `compile`."""

from __future__ import annotations

import enum
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

from ortcore.contract.cache import BlobCache
from ortcore.contract.executable import Executable
from ortcore.contract.memory import Device, Memory
from ortcore.contract.operators import Operator
from ortcore.contract.options import ProviderOptions
from ortcore.contract.types import Array

if TYPE_CHECKING:
    import onnx_ir as ir

CONTRACT_VERSION = 1

# By input name. None stands for a size, or a whole shape, that is not known.
Shapes: TypeAlias = Mapping[str, Sequence[int | None] | None]


class Needs(enum.Enum):
    """What a provider must know about a partition's inputs before it can compile it.

    Where the model does not say, the core waits for a call, specialises the partition to that
    call, and offers it to `claim` again. With SHAPES, small inputs that decide shapes (the
    target of a Reshape, say) become constants too.
    """

    NOTHING = enum.auto()
    RANKS = enum.auto()
    SHAPES = enum.auto()


class Provider(ABC):
    """A way to run nodes. One instance serves one session.

    A provider needs a `name`, `claim` and `compile`. Every other member has a default.
    """

    name: ClassVar[str]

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

    # Starting and stopping

    Options: ClassVar[type[ProviderOptions]] = ProviderOptions
    contract_version: ClassVar[int] = CONTRACT_VERSION
    # An option that says where the vendor's library is. If it is set, `unavailable` is not asked.
    library_option: ClassVar[str | None] = None
    # Whether executables still work in a forked child. Threads and device handles do not.
    fork_safe: ClassVar[bool] = False

    def __init__(self, options: Any) -> None:
        """Raise `InvalidArgument` for options that cannot work, which stops the session, and
        `EPFail` if the device will not start, which only warns."""
        self.options = options

    @classmethod
    def unavailable(cls) -> str | None:
        """Why this provider cannot run here and how to fix that, or None if it can."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the device. The session's executables are closed already."""

    # Compiling

    needs: Needs = Needs.NOTHING
    # The most variants of one partition to keep, where `needs` calls for them.
    max_variants: int = 8
    # Larger partitions are cut, for a compiler whose time grows faster than the graph.
    max_partition_nodes: int | None = None

    def anticipate(self, context: Context) -> None:  # noqa: B027
        """Start slow work that needs no graph in a thread, while the core prepares the graph.

        Called once before the first claim, and only in a session that will compile.
        """

    def restore(self, stored: Any, threads: int) -> Executable | None:
        """The executable for what `Executable.stored` gave, or None if it does not suit here.

        No graph has been read, so import nothing that needs `onnx`.
        """
        return None

    # The device

    # "CPU", "GPU" or "NPU": the default device's kind, for `get_device` and `get_ep_devices`.
    hardware: ClassVar[str] = "CPU"
    # The hardware, as reports name it.
    device: str = "CPU"
    # None for a provider that takes and returns NumPy arrays.
    memory: Memory | None = None

    @classmethod
    def memory_for(cls, device: Device) -> Memory | None:
        """The memory of `device` if it is this provider's kind, for values outside a session."""
        return None

    # Joining CPUExecutionProvider

    # Set this to volunteer. The lowest rank that has the user's options leads the chain.
    cpu_chain_rank: ClassVar[int | None] = None
    # Its executables export their work, so it leads when the session is to be saved.
    exports: ClassVar[bool] = False
    # Set by the one KernelProvider that runs everything: it ends the chain and folds constants.
    last_resort: ClassVar[bool] = False

    def worthwhile(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether a partition of `nodes` gains more than the hand-over to it costs."""
        return True

    # Compiling ahead of time

    @classmethod
    def cannot_compile(cls) -> str | None:
        """As `unavailable`, for claiming and saving only: a build machine may lack the device."""
        return cls.unavailable()

    def save(self, part: Partition, context: Context, folder: Path) -> Saved:
        """Write the partition in the vendor's own format for `ortcore compile`, if it has one."""
        return Saved()

    # Listings and tools

    # Other runtimes' providers whose hardware this one serves. A user who asks for one is told.
    alternative_to: ClassVar[Collection[str]] = ()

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


@dataclass(frozen=True)
class Partition:
    """Claimed nodes as a closed graph: the provider's own copy, which it may rewrite.

    The executable takes `graph.inputs` and returns `graph.outputs`, in order. Every input is
    read by a node, every output is computed by one, and none repeats. Weights are read-only
    initializers that share the model's memory.
    """

    graph: ir.Graph
    name: str


class Simplify(Protocol):
    """The core's simplifier, which a provider may run on its own graphs."""

    @property
    def operators(self) -> Mapping[tuple[str, str], Operator]:
        """The session's operators from outside the standard, by domain and name."""

    def __call__(
        self,
        graph: ir.Graph,
        shapes: Shapes | None = None,
        values: Mapping[str, Array] | None = None,
        *,
        expand: Callable[[ir.Node], bool] | None = None,
    ) -> ir.Graph:
        """A copy of a closed graph with its shapes inferred and its constants folded.

        Args:
            shapes: shapes to assume, by input name. An initializer named here becomes an input,
                after the others.
            values: inputs to treat as these constants. They stay inputs, which nothing reads.
            expand: picks the nodes to replace by their definitions, among those of operators
                that ONNX defines as functions.
        """

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        """The function of NumPy arrays with which folding computes the node."""

    def evaluate(self, node: ir.Node, operands: list[Array | None]) -> list[Array] | None:
        """The node's results for these operands, as folding computes them. None if it fails."""


@dataclass(frozen=True)
class Context:
    """What a provider may know of its session."""

    simplify: Simplify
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
    # The session's cache, or else the user's default one. None if that is turned off.
    cache: BlobCache | None = None


@dataclass(frozen=True)
class Saved:
    """What `Provider.save` wrote, and what the user should know of it."""

    files: Sequence[Path] = ()
    notes: Sequence[str] = ()
