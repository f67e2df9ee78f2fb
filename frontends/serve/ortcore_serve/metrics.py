"""The server's counts, in Prometheus' format. No label holds a client's text."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ortcore_serve.calls import Ledger
from ortcore_serve.models.repository import Repository
from ortcore_serve.models.version import ModelVersion
from ortcore_serve.statistics import BUCKETS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LABELS = ["model", "version"]
_COUNTERS: dict[str, tuple[str, Callable[[ModelVersion], float]]] = {
    "success": ("Requests answered.", lambda v: v.statistics.success.count),
    "failure": ("Requests refused, failed or abandoned.", lambda v: v.statistics.fail.count),
    "rows": ("Rows computed.", lambda v: v.statistics.rows),
    "executions": ("Calls of the model.", lambda v: v.statistics.executions.count),
    "compute_seconds": ("Time in those calls.", lambda v: v.statistics.executions.ns / 1e9),
    "queue_seconds": ("Time that requests waited.", lambda v: v.statistics.queue.ns / 1e9),
}
_GAUGES: dict[str, tuple[str, Callable[[ModelVersion], float]]] = {
    "queued": ("Requests that are waiting.", lambda v: v.scheduler.queued),
    "ready": ("1 if the model can answer.", lambda v: v.is_ready),
}


class Metrics(Collector):
    def __init__(self, repository: Repository, ledger: Ledger) -> None:
        self._repository = repository
        self._ledger = ledger
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        ledger = self._ledger
        responses = CounterMetricFamily(
            "ortcore_responses", "Responses of any kind.", labels=["protocol", "status"]
        )
        for (protocol, status), count in sorted(ledger.responses.items()):
            responses.add_metric([protocol, str(status)], count)
        yield responses
        yield GaugeMetricFamily("ortcore_held_bytes", "Of messages in memory.", ledger.held_bytes)
        yield CounterMetricFamily("ortcore_log_dropped", "Lines not written.", ledger.log.dropped)
        versions = self._repository.versions()
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (meaning, read) in table.items():
                family = kind(f"ortcore_inference_{name}", meaning, labels=_LABELS)
                for version in versions:
                    family.add_metric([version.name, version.number], read(version))
                yield family
        yield _durations(versions)


def _durations(versions: list[ModelVersion]) -> Metric:
    family = HistogramMetricFamily(
        "ortcore_inference_duration_seconds", "Time to answer a request.", labels=_LABELS
    )
    bounds = [*(str(ns / 1e9) for ns in BUCKETS), "+Inf"]
    for version in versions:
        buckets = list(zip(bounds, itertools.accumulate(version.statistics.histogram)))
        seconds = version.statistics.success.ns / 1e9
        family.add_metric([version.name, version.number], buckets, seconds)
    return family
