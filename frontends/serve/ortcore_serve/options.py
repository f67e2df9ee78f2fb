"""What to serve, where, and within which limits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from ortcore import SessionOptions

MIB = 2**20

# Called once the models have loaded, with the addresses and the state of each model.
Started: TypeAlias = Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    # Each is FILE, NAME=FILE or a repository folder.
    models: Sequence[str]
    providers: Sequence[Any] = ()
    session_options: SessionOptions = field(default_factory=SessionOptions)
    # How many of a model's newest versions are served.
    keep_versions: int = 1

    # A Ray cluster to run the models on, and the arguments of its `ClusterOptions`.
    address: str | None = None
    cluster_options: Mapping[str, Any] = field(default_factory=dict)

    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    token: str = field(default="", repr=False)
    no_auth: bool = False
    allow_host: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None

    # The most rows that are joined into one call.
    max_batch_size: int = 64
    # Also batch on providers whose last digits may depend on the batch's size.
    inexact_batching: bool = False
    # Calls of one model at a time. None leaves it to the model.
    concurrency: int | None = None

    max_request_mib: int = 64
    # Requests that may wait for one model.
    max_queue: int = 256
    max_connections: int = 2048
    # Seconds for which a client may stall while it sends a request or reads a response.
    client_timeout: float = 20
    # Log only the requests that fail.
    quiet: bool = False

    @cached_property
    def max_request_bytes(self) -> int:
        return self.max_request_mib * MIB

    @cached_property
    def max_response_bytes(self) -> int:
        return 4 * self.max_request_bytes

    @cached_property
    def max_held_bytes(self) -> int:
        """For all the requests and responses that are in memory at once."""
        return 4 * self.max_request_bytes

    @cached_property
    def max_objects(self) -> int:
        """JSON values and strings in one message. Each is an object many times its encoded size."""
        return self.max_request_bytes // 16
