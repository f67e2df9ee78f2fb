"""Finding the fastest providers and options whose error stays within a tolerance."""

import dataclasses
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortcore.errors import FallbackWarning, InvalidArgument, OrtcoreError, warn
from ortcore.frontend import (
    CPU,
    Engine,
    Model,
    Provider,
    RunContext,
    Settings,
    Source,
    catalog,
    make_context,
    prepare,
    why_unavailable,
)
from ortcore_cli.tools.bench import warm_up
from ortcore_cli.tools.divergence import is_random
from ortcore_cli.tools.engines import Feed, as_model, opened, outputs_of, with_custom_ops
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.sensitivity import sensitive_nodes
from ortcore_cli.tools.timing import time_calls
from ortcore_cli.tools.tolerant import tolerant_products, weighted_products

# Exact float32 runs differ by this much when sums are taken in another order.
ROUNDING = 1e-5
EXACT_NODES_OPTION = "fp32_nodes"
INT8_OPS_OPTION, INT8_NODES_OPTION = "int8_ops", "int8_nodes"
# A candidate must beat the default by more than the noise of a timing.
_MARGIN = 1.05
_HOPELESS = 3.0
_TURNS = 5


@dataclass(frozen=True)
class Trial:
    providers: list[Any]
    # For one pass over the feeds. Infinite, as is the error, if the trial failed.
    seconds: float
    # The largest relative L2 error of any output on any feed.
    error: float
    note: str = ""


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
    tuner = Tuner(as_model(model), feeds, tolerance, with_custom_ops(None, custom_ops))
    trials = []
    for trial in tuner.trials():
        trials.append(trial)
        if on_trial:
            on_trial(trial)
    return tuner.choose(trials).providers


class Tuner:
    def __init__(
        self,
        model: Model,
        feeds: Sequence[Feed],
        tolerance: float,
        settings: Settings,
        *,
        only: Sequence[str] = (),
        seconds: float = 1.0,
    ) -> None:
        """`only` names the providers to try; each trial is timed for `seconds`."""
        self.feeds = [feeds] if isinstance(feeds, Mapping) else list(feeds)
        if not self.feeds:
            raise InvalidArgument("Tuning needs at least one sample feed.")
        if not tolerance >= 0:
            raise InvalidArgument(f"The tolerance is {tolerance}, but must be 0 or more.")
        for name in only:
            if name != CPU and name not in catalog().providers:
                raise InvalidArgument(f"Cannot tune {name}: {catalog().why_missing(name)}.")
        self.model, self.settings, self.only, self.seconds = model, settings, only, seconds
        self.limit = max(tolerance, ROUNDING)
        self.exact = outputs_of(model, [CPU], settings, self.feeds)
        self.best_seconds = math.inf

    def trials(self) -> Iterator[Trial]:
        """The first is the default."""
        with opened(self.model, [CPU], self.settings) as engine:
            self._run_default = run_all = functools.partial(self._run_all, engine)
            warm_up(engine, self.feeds)
            seconds = statistics.median(time_calls(run_all, self.seconds, 3))
            self.best_seconds = self._default_seconds = seconds
            default = Trial([CPU], seconds, relative_error(run_all(), self.exact))
            yield default
            if default.error > self.limit and any(map(is_random, self.model.graph)):
                warn("The model's outputs differ from run to run, so no setting can be checked.")
                return
            for kind in self._kinds():
                yield from self._try_provider(kind, default)

    def choose(self, trials: Sequence[Trial]) -> Trial:
        """Of those that noise cannot tell from the fastest, the default, or else the most exact."""
        allowed = [trial for trial in trials if trial.error <= self.limit]
        enough = _MARGIN * min((trial.seconds for trial in allowed), default=math.inf)
        if trials[0].seconds <= enough:
            return trials[0]
        return min((t for t in allowed if t.seconds <= enough), key=lambda t: (t.error, t.seconds))

    def _try_provider(self, kind: type[Provider], default: Trial) -> Iterator[Trial]:
        is_default = kind.cpu_chain_rank is not None
        fields = {field.name for field in dataclasses.fields(kind.Options)}
        tried: list[tuple[Mapping[str, Any], Trial]] = [({}, default)] if is_default else []
        for options in [*([] if is_default else [{}]), *kind.tunings()]:
            int8_ops = options.get(INT8_OPS_OPTION, ())
            if int8_ops and not weighted_products(self._graph, int8_ops):
                continue
            trial = self._try([(kind.name, dict(options)) if options else kind.name])
            tried.append((options, trial))
            yield trial
            is_coarse = trial.error > self.limit > ROUNDING
            if not is_coarse or trial.seconds * _MARGIN >= self.best_seconds:
                continue
            if int8_ops and INT8_NODES_OPTION in fields:
                yield from self._try_some_int8(kind.name, tried)
            elif EXACT_NODES_OPTION in fields:
                yield from self._try_mixed(kind.name, options)

    def _kinds(self) -> list[type[Provider]]:
        named = [name for name in self.only if name != CPU]
        kinds = [
            kind
            for kind in catalog().providers.values()
            if (kind.name in named or not named)
            and not why_unavailable(kind)
            and (kind.name in named or not kind.unlisted())
        ]
        return sorted(kinds, key=lambda kind: kind.last_resort)

    def _try(self, providers: list[Any], note: str = "") -> Trial:
        try:
            with (
                warnings.catch_warnings(action="ignore", category=FallbackWarning),
                opened(self.model, providers, self.settings) as engine,
            ):
                run_all = functools.partial(self._run_all, engine)
                error = relative_error(run_all(), self.exact)
                (seconds,) = time_calls(run_all, 0)
                if seconds < _HOPELESS * self.best_seconds + 0.01:
                    warm_up(engine, self.feeds)
                    seconds = self._time_beside_default(run_all)
                    # A provider may compute recurring shapes another way.
                    error = max(error, relative_error(run_all(), self.exact))
        except OrtcoreError as failure:
            return Trial(providers, math.inf, math.inf, str(failure))
        if error <= self.limit:
            self.best_seconds = min(self.best_seconds, seconds)
        return Trial(providers, seconds, error, note)

    def _run_all(self, engine: Engine) -> list[Any]:
        return [engine.run(None, feed, RunContext()) for feed in self.feeds]

    def _time_beside_default(self, run_all: Callable[[], object]) -> float:
        """A shared machine's speed drifts by more than candidates differ, so they take turns."""

        def turn(call: Callable[[], object]) -> float:
            return statistics.median(time_calls(call, self.seconds / _TURNS))

        ratios = [turn(run_all) / turn(self._run_default) for _ in range(_TURNS)]
        return self._default_seconds * statistics.median(ratios)

    def _try_mixed(self, name: str, options: Mapping[str, Any]) -> Iterator[Trial]:
        def providers(nodes: Sequence[str]) -> list[Any]:
            return [(name, {**options, EXACT_NODES_OPTION: list(nodes)})]

        graph = self._graph
        for nodes in sensitive_nodes(graph, lambda n: self._error(providers(n)), self.limit):
            trial = self._try(providers(nodes), f"{len(nodes)} of {len(graph)} nodes in float32")
            yield trial
            if trial.error <= self.limit:
                return

    def _try_some_int8(
        self, name: str, tried: Sequence[tuple[Mapping[str, Any], Trial]]
    ) -> Iterator[Trial]:
        """The last trial was too coarse with all its products in integers."""
        options, whole = tried[-1]
        rest = {key: value for key, value in options.items() if key != INT8_OPS_OPTION}
        base = next((trial for known, trial in tried if known == rest), None)
        # A few integer products would not make up for a slower precision in all the others.
        if base is None or base.error > self.limit or base.seconds > _MARGIN * self.best_seconds:
            return

        def providers(nodes: Sequence[str]) -> list[Any]:
            return [(name, {**rest, INT8_NODES_OPTION: list(nodes)})]

        products = weighted_products(self._graph, options[INT8_OPS_OPTION])
        errors = base.error, whole.error
        sets = tolerant_products(products, lambda n: self._error(providers(n)), errors, self.limit)
        for nodes in sets:
            trial = self._try(providers(nodes), f"{len(nodes)} of {len(products)} products in int8")
            yield trial
            if trial.error <= self.limit:
                return

    def _error(self, providers: list[Any]) -> float:
        try:
            outputs = outputs_of(self.model, providers, self.settings, self.feeds)
        except OrtcoreError:
            return math.inf
        return relative_error(outputs, self.exact)

    @functools.cached_property
    def _graph(self) -> ir.Graph:
        """As providers see it."""
        return prepare(self.model, self.settings, make_context(self.settings, self.model)).graph
