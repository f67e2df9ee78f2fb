"""From a user's `providers` list to started providers, the CPU chain included."""

import dataclasses
import functools
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ortcore.contract.errors import EPFail, FallbackWarning, InvalidArgument, warn
from ortcore.contract.operators import Operator
from ortcore.contract.options import ProviderOptions, options_as_strings, parse_options
from ortcore.contract.provider import Provider
from ortcore.planning.discovery import LastResort, catalog, why_unavailable
from ortcore.runtime.forks import note_started, why_lost

CPU = "CPUExecutionProvider"
PROVIDERS_VARIABLE = "ORTCORE_PROVIDERS"

# What programs pass to ONNX Runtime's CPU provider that has no counterpart here.
_IGNORED_CPU_OPTIONS = ("arena_extend_strategy", "device_id", "enable_cpu_mem_arena", "use_arena")


class ProviderRequest(NamedTuple):
    """An entry of a `providers` list, parsed."""

    name: str
    options: Mapping[str, Any]
    # The class, for a provider that was passed in place of a name.
    kind: type[Provider] | None = None


class StartedProvider(NamedTuple):
    provider: Provider
    # False for a member of the CPU chain.
    listed: bool


class Lead(NamedTuple):
    """What a session asks of the volunteer that leads its CPU chain."""

    # The providers that compiled its EPContext nodes, and whether it has any other nodes.
    compiled_by: Collection[str] = ()
    has_other_nodes: bool = True
    must_export: bool = False

    def order(self, suited: Sequence[type[Provider]]) -> list[type[Provider]]:
        """The volunteers to try, given those that have the user's options."""
        first = [kind for kind in volunteers() if kind.name in self.compiled_by]
        if not self.has_other_nodes:
            return first
        if self.must_export:
            first += [kind for kind in suited if kind.exports and not why_unavailable(kind)]
        return list(dict.fromkeys([*first, *suited, *volunteers()]))


@dataclass
class Selection:
    """A session's providers, in the order in which they are asked."""

    started: list[StartedProvider] = field(default_factory=list)
    # What `get_provider_options()` reports, by the names that `get_providers()` does.
    options: dict[str, dict[str, str]] = field(default_factory=dict)
    # Why each provider that was started only to plan or save cannot run here.
    absent: dict[str, str] = field(default_factory=dict)

    def close(self) -> None:
        while self.started:
            self.started.pop().provider.close()


def parse_providers(text: str) -> list[Any]:
    """A `providers` list from JSON or from comma-separated names."""
    if not text.lstrip().startswith(("[", "{")):
        return [name.strip() for name in text.split(",") if name.strip()]
    try:
        entries = json.loads(text)
    except ValueError as error:
        raise InvalidArgument(f"The providers list {text!r} is not valid JSON: {error}.") from None
    if not isinstance(entries, list):
        raise InvalidArgument(f"The providers {text!r} must be a JSON list.")
    return [tuple(entry) if isinstance(entry, list) else entry for entry in entries]


def requests_from(
    providers: Iterable[Any] | None, *, environment: bool = True
) -> list[ProviderRequest]:
    """Each entry is a name or a Provider class, alone or paired with a dict of options."""
    if environment and os.environ.get(PROVIDERS_VARIABLE, "").strip():
        providers = parse_providers(os.environ[PROVIDERS_VARIABLE])
    requests: dict[str, ProviderRequest] = {}
    for entry in [providers] if isinstance(providers, str) else providers or ():
        which, options = (
            entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, {})
        )
        kind = which if isinstance(which, type) and issubclass(which, Provider) else None
        name = kind.name if kind else which
        if not isinstance(name, str) or not isinstance(options or {}, Mapping):
            raise InvalidArgument(
                f"Provider {entry!r} must be a name, or a pair of a name and a dict of options."
            )
        if name in requests:
            warn(f"Duplicate provider {name!r} encountered, ignoring.")
        requests.setdefault(name, ProviderRequest(name, dict(options or {}), kind))
    return list(requests.values())


def start(
    requests: Sequence[ProviderRequest],
    *,
    strict: bool,
    compile_only: bool = False,
    operators: Iterable[Operator] = (),
    lead: Lead | None = None,
) -> Selection:
    """Start the listed providers, warning of any that cannot, and add the CPU chain.

    The last provider gets the custom operators: the plugins', and the session's `operators`.
    """
    if not requests or not (strict or any(request.name == CPU for request in requests)):
        requests = [*requests, ProviderRequest(CPU, {})]
    selection = Selection()
    problems = []
    try:
        for request in requests:
            if request.name == CPU:
                _start_chain(request.options, selection, lead or Lead())
            elif problem := _start_listed(request, selection, compile_only):
                problems.append(f"{request.name} is not available: {problem.rstrip('.')}.")
        for provider, _ in selection.started:
            note_started(type(provider))
        if not selection.started:
            raise EPFail(f"{' '.join(problems)} Fallback to the CPU is disabled.")
        for problem in problems:
            warn(f"{problem} Using {', '.join(selection.options)}.", FallbackWarning)
    except BaseException:
        selection.close()
        raise
    for provider, _ in selection.started:
        if provider.last_resort:
            cast(LastResort, provider).add_operators([*catalog().operators.values(), *operators])
    return selection


def _start_listed(request: ProviderRequest, selection: Selection, compile_only: bool) -> str | None:
    kind = request.kind or catalog().providers.get(request.name)
    if kind is None:
        return catalog().why_missing(request.name)
    is_located = kind.library_option and request.options.get(kind.library_option)
    if reason := why_lost(kind) if is_located else why_unavailable(kind, compile_only=compile_only):
        return reason
    options = parse_options(kind.Options, request.options, kind.name)
    try:
        selection.started.append(StartedProvider(kind(options), listed=True))
    except EPFail as error:
        return str(error)
    selection.options[kind.name] = options_as_strings(options)
    if compile_only and not is_located and (reason := why_unavailable(kind)):
        selection.absent[kind.name] = reason
    return None


def volunteers() -> list[type[Provider]]:
    """The providers that may lead the CPU chain, best first."""
    found = [kind for kind in catalog().providers.values() if kind.cpu_chain_rank is not None]
    return sorted(found, key=lambda kind: kind.cpu_chain_rank or 0)


def _option_names(table: type[ProviderOptions]) -> set[str]:
    return {option.name for option in dataclasses.fields(table)}


def _start_chain(given: Mapping[str, Any], selection: Selection, lead: Lead) -> None:
    """Start one volunteer and the last resort. Two volunteers' thread pools would take turns."""
    options = {key: value for key, value in given.items() if key not in _IGNORED_CPU_OPTIONS}
    suited = _volunteers_with(options.keys())
    selection.options[CPU] = {key: str(value) for key, value in given.items()}

    listed = [provider for provider, _ in selection.started]
    if any(p.last_resort and p.options == p.Options() for p in listed):
        return  # Nothing would reach the chain, so its libraries need not load.
    if not any(p.cpu_chain_rank is not None and p.device == type(p).device for p in listed):
        _start_volunteer(lead.order(suited), options, selection)
    if not any(provider.last_resort for provider in listed):
        selection.started.append(StartedProvider(catalog().start_last_resort(), listed=False))


def _volunteers_with(given: Set[str]) -> list[type[Provider]]:
    names = {kind: _option_names(kind.Options) for kind in volunteers()}
    valid = _option_names(ProviderOptions).union(*names.values(), _IGNORED_CPU_OPTIONS)
    for key in given - valid:
        listed = ", ".join(sorted(valid))
        raise InvalidArgument(f"{CPU} has no option {key!r}. Valid options: {listed}.")
    suited = [kind for kind, own in names.items() if given <= own]
    if names and not suited:
        lacks = [f"{kind.name} lacks {', '.join(sorted(given - n))}" for kind, n in names.items()]
        raise InvalidArgument(f"No provider behind {CPU} has all its options: {'; '.join(lacks)}.")
    return suited


def _start_volunteer(
    kinds: Iterable[type[Provider]], given: Mapping[str, Any], selection: Selection
) -> None:
    """Start the first that can, with those of the options that it has."""
    for kind in kinds:
        own = {key: given[key] for key in _option_names(kind.Options) if key in given}
        options = parse_options(kind.Options, own, CPU)
        try:
            if reason := why_unavailable(kind):
                raise EPFail(reason)
            selection.started.append(StartedProvider(kind(options), listed=False))
            return
        except EPFail as error:
            _warn_once(f"{CPU} goes on without {kind.name}: {error}")


@functools.cache
def _warn_once(message: str) -> None:
    warn(message, FallbackWarning)


def available_providers() -> list[str]:
    """Accelerators first, then the CPU's providers, so that the list is a good `providers` list."""
    usable = [
        kind
        for kind in catalog().providers.values()
        if not why_unavailable(kind) and not kind.unlisted()
    ]
    order = {kind: place for place, kind in enumerate(volunteers())}
    usable.sort(key=lambda kind: (kind.last_resort, order.get(kind, -1)))
    return [*(kind.name for kind in usable), CPU]
