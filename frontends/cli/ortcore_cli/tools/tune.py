"""Finding the fastest providers and options whose error stays within a tolerance."""

import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.errors import FallbackWarning, InvalidArgument, OrtcoreError, warn
from ortcore.frontend import CPU, Provider, ProviderRequest, Source, catalog, why_unavailable
from ortcore_cli.tools.divergence import is_random
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.mixed_precision import (
    can_save_time,
    nodes_with_weights,
    sensitive_nodes,
    tolerant_nodes,
)
from ortcore_cli.tools.setup import Feed, Setup, as_providers, run_feeds, warm_up
from ortcore_cli.tools.timing import TURNS, time_calls

Options: TypeAlias = Mapping[str, Any]

# Exact float32 runs differ by this much when sums are taken in another order.
ROUNDING = 1e-5
# A candidate must beat the default by more than the noise of a timing.
_MARGIN = 1.05
# A candidate whose first pass is this many times slower than the best is not timed again.
_HOPELESS = 3.0


@dataclass(frozen=True)
class Trial:
    providers: list[Any]
    # For one pass over the feeds. Infinite, as is the error, if the trial failed.
    seconds: float
    # The largest relative L2 error of any output on any feed.
    error: float
    note: str = ""
    # The provider and its options, without lists of nodes.
    label: str = dataclasses.field(default=CPU, repr=False)


def tune(
    model: Source,
    feeds: Sequence[Feed],
    tolerance: float = 0.0,
    *,
    on_trial: Callable[[Trial], object] | None = None,
    custom_ops: Iterable[Any] = (),
) -> list[Any]:
    """The fastest `providers` list here whose error on `feeds` stays within `tolerance`.

    The error is relative L2, against CPUExecutionProvider; float32 rounding does not count.
    `on_trial` is given each candidate's time and error.
    """
    tuner = Tuner(Setup.parse(model, None, custom_ops), feeds, tolerance)
    trials = []
    for trial in tuner.trials():
        trials.append(trial)
        if on_trial:
            on_trial(trial)
    return tuner.choose(trials).providers


class Tuner:
    def __init__(
        self, setup: Setup, feeds: Sequence[Feed], tolerance: float, seconds: float = 1.0
    ) -> None:
        """If `setup` lists providers, only those are tried. Each trial is timed for `seconds`."""
        self.feeds = [feeds] if isinstance(feeds, Mapping) else list(feeds)
        if not self.feeds:
            raise InvalidArgument("Tuning needs at least one sample feed.")
        if not tolerance >= 0:
            raise InvalidArgument(f"The tolerance is {tolerance}, but must be 0 or more.")
        self.only = [request.name for request in setup.requests if request.name != CPU]
        for name in self.only:
            if name not in catalog().providers:
                raise InvalidArgument(f"Cannot tune {name}: {catalog().why_missing(name)}.")
        self.setup, self.seconds = setup.on(ProviderRequest(CPU, {})), seconds
        self.limit = max(tolerance, ROUNDING)
        self.exact = self.setup.outputs(*self.feeds)
        self.best_seconds = math.inf

    def trials(self) -> Iterator[Trial]:
        """The first is the default."""
        with self.setup.open() as engine:
            self._run_default = run_all = functools.partial(run_feeds, engine, *self.feeds)
            warm_up(engine, *self.feeds)
            seconds = statistics.median(time_calls(run_all, self.seconds, 3))
            self.best_seconds = self._default_seconds = seconds
            default = Trial([CPU], seconds, relative_error(run_all(), self.exact))
            yield default
            if default.error > self.limit and any(map(is_random, self.setup.model.graph)):
                warn("The model's outputs differ from run to run, so no setting can be checked.")
                return
            leader = type(engine.selection.started[0].provider)
            for kind in self._kinds():
                yield from self._try_provider(kind, default if kind is leader else None)

    def choose(self, trials: Sequence[Trial]) -> Trial:
        """Of those that noise cannot tell from the fastest, the default, or else the most exact."""
        allowed = [trial for trial in trials if trial.error <= self.limit]
        enough = _MARGIN * min((trial.seconds for trial in allowed), default=math.inf)
        if trials[0].seconds <= enough:
            return trials[0]
        return min((t for t in allowed if t.seconds <= enough), key=lambda t: (t.error, t.seconds))

    def _kinds(self) -> list[type[Provider]]:
        kinds = [
            kind
            for kind in catalog().providers.values()
            if (kind.name in self.only or not self.only)
            and not why_unavailable(kind)
            and (kind.name in self.only or not kind.unlisted())
        ]
        return sorted(kinds, key=lambda kind: kind.last_resort)

    def _try_provider(self, kind: type[Provider], default: Trial | None) -> Iterator[Trial]:
        """`default` is the trial without options, if that has been made."""
        mixed = kind.Options.mixed_precision
        fields = {field.name for field in dataclasses.fields(kind.Options)}
        tried: list[tuple[Options, Trial]] = [({}, default)] if default else []
        for options in [*([] if default else [{}]), *kind.tunings()]:
            quantized = options.get(mixed.quantized_ops, ())
            if quantized and not nodes_with_weights(self._graph, quantized):
                continue
            trial = self._try(kind, options)
            tried.append((options, trial))
            yield trial
            is_inexact = trial.error > self.limit > ROUNDING
            if not is_inexact or trial.seconds * _MARGIN >= self.best_seconds:
                continue
            if quantized and mixed.quantized_nodes in fields:
                yield from self._quantize_some(kind, tried)
            elif mixed.exact_nodes in fields:
                yield from self._keep_some_exact(kind, options)

    def _keep_some_exact(self, kind: type[Provider], options: Options) -> Iterator[Trial]:
        mixed = kind.Options.mixed_precision
        error_with = functools.partial(self._error, kind, options, mixed.exact_nodes)
        sets = sensitive_nodes(self._graph, error_with, self.limit)
        note = f"of {len(self._graph)} nodes in {mixed.exact_label}"
        return self._try_sets(kind, options, mixed.exact_nodes, sets, note)

    def _quantize_some(
        self, kind: type[Provider], tried: Sequence[tuple[Options, Trial]]
    ) -> Iterator[Trial]:
        """The last trial, which quantized whole operator types, was too inexact."""
        mixed, (options, whole) = kind.Options.mixed_precision, tried[-1]
        rest = {key: value for key, value in options.items() if key != mixed.quantized_ops}
        base = next((trial for known, trial in tried if known == rest), None)
        # A few quantized nodes would not make up for a slower precision in all the others.
        if base is None or base.error > self.limit or base.seconds > _MARGIN * self.best_seconds:
            return iter(())
        if not can_save_time(base.error, whole.error, self.limit):
            return iter(())
        candidates = nodes_with_weights(self._graph, options[mixed.quantized_ops])
        error_with = functools.partial(self._error, kind, rest, mixed.quantized_nodes)
        sets = tolerant_nodes(candidates, error_with, base.error, self.limit)
        note = f"of {len(candidates)} products in {mixed.quantized_label}"
        return self._try_sets(kind, rest, mixed.quantized_nodes, sets, note)

    def _try_sets(
        self, kind: type[Provider], options: Options, key: str, sets: Iterable[list[str]], note: str
    ) -> Iterator[Trial]:
        """Give the option `key` each set of nodes in turn, until one meets the tolerance."""
        for nodes in sets:
            trial = self._try(kind, {**options, key: nodes}, f"{len(nodes)} {note}")
            yield dataclasses.replace(trial, label=_label(kind, options))
            if trial.error <= self.limit:
                return

    def _try(self, kind: type[Provider], options: Options, note: str = "") -> Trial:
        request = ProviderRequest(kind.name, dict(options))
        try:
            with (
                warnings.catch_warnings(action="ignore", category=FallbackWarning),
                self.setup.on(request).open() as engine,
            ):
                run_all = functools.partial(run_feeds, engine, *self.feeds)
                error = relative_error(run_all(), self.exact)
                (seconds,) = time_calls(run_all, 0)
                if seconds < _HOPELESS * self.best_seconds + 0.01:
                    warm_up(engine, *self.feeds)
                    seconds = self._time_beside_default(run_all)
                    # A provider may compute recurring shapes another way.
                    error = max(error, relative_error(run_all(), self.exact))
        except OrtcoreError as failure:
            seconds, error, note = math.inf, math.inf, str(failure)
        if error <= self.limit:
            self.best_seconds = min(self.best_seconds, seconds)
        return Trial(as_providers([request]), seconds, error, note, _label(kind, options))

    def _time_beside_default(self, run_all: Callable[[], object]) -> float:
        def turn(call: Callable[[], object]) -> float:
            return statistics.median(time_calls(call, self.seconds / TURNS))

        ratios = [turn(run_all) / turn(self._run_default) for _ in range(TURNS)]
        return self._default_seconds * statistics.median(ratios)

    def _error(
        self, kind: type[Provider], options: Options, key: str, nodes: Sequence[str]
    ) -> float:
        setup = self.setup.on(ProviderRequest(kind.name, {**options, key: list(nodes)}))
        try:
            return relative_error(setup.outputs(*self.feeds), self.exact)
        except OrtcoreError:
            return math.inf

    @functools.cached_property
    def _graph(self) -> ir.Graph:
        return self.setup.prepared().model.graph


def _label(kind: type[Provider], options: Options) -> str:
    texts = {key: ",".join(v) if isinstance(v, list) else v for key, v in options.items()}
    return " ".join([kind.name, *(f"{key}={text}" for key, text in texts.items())])
