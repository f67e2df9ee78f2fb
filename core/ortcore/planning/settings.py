"""A session's choices, and the config entries that the core reads."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortcore.contract.cache import CACHE_ENTRY, BlobCache, default_cache
from ortcore.contract.operators import Operator
from ortcore.runtime.observers.trace import Profiler

ENABLE, FILE_PATH, EMBED_MODE = "ep.context_enable", "ep.context_file_path", "ep.context_embed_mode"
STRICT_ENTRY = "session.disable_cpu_ep_fallback"


@dataclass(frozen=True)
class Settings:
    """A session's choices, apart from its providers. `Context` explains those it shares."""

    config: Mapping[str, str] = field(default_factory=dict)
    threads: int = 0
    shared_threads: bool = False
    log: logging.Logger = field(default_factory=lambda: logging.getLogger("ortcore"))
    # Sizes for the inputs' named dimensions, and whole shapes by input name.
    dimensions: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # Sizes for the inputs' free dimensions, by denotation in lower case.
    denotations: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    # Definitions of this session's own operators.
    operators: Sequence[Operator] = ()
    # Records every compilation and run.
    profiler: Profiler | None = None
    # Place the nodes but compile nothing, even on providers whose device is elsewhere.
    plan_only: bool = False
    # Do that only for the providers whose device is elsewhere, and compile for the rest.
    plan_absent: bool = False
    # The caller will export the compiled partitions.
    saving: bool = False
    # A provider that gets no node, though it is listed.
    passed_over: str = ""

    @property
    def strict(self) -> bool:
        return self.config.get(STRICT_ENTRY) == "1"

    @property
    def cache(self) -> BlobCache | None:
        folder = self.config.get(CACHE_ENTRY)
        return BlobCache(folder) if folder else default_cache()
