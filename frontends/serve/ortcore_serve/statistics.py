"""What one version of a model has done. Only the event loop's thread touches it."""

import bisect
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

# The upper ends of the histogram's buckets, in nanoseconds: 0.1 ms to 50 s.
BUCKETS = tuple(step * 10**power for power in range(5, 11) for step in (1, 2, 5))
_MAX_BATCH_SIZES = 256


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


class Statistics:
    def __init__(self) -> None:
        self.success, self.fail = Duration(), Duration()
        self.queue, self.compute = Duration(), Duration()
        self.executions = Duration()
        self.rows = 0
        self.histogram = [0] * (len(BUCKETS) + 1)
        self._by_batch_size = defaultdict[int, Duration](Duration)
        self._last_inference = 0.0

    def count_request(self, ns: int, *, succeeded: bool) -> None:
        if succeeded:
            self.success.add(ns)
            self.histogram[bisect.bisect_left(BUCKETS, ns)] += 1
        else:
            self.fail.add(ns)

    def count_execution(self, rows: int, ns: int) -> None:
        self.executions.add(ns)
        self.rows += rows
        self._last_inference = time.time()
        if rows in self._by_batch_size or len(self._by_batch_size) < _MAX_BATCH_SIZES:
            self._by_batch_size[rows].add(ns)

    def to_dict(self) -> dict[str, Any]:
        """As Triton's statistics extension has them."""
        return {
            "last_inference": int(self._last_inference * 1000),
            "inference_count": self.rows,
            "execution_count": self.executions.count,
            "inference_stats": {
                "success": asdict(self.success),
                "fail": asdict(self.fail),
                "queue": asdict(self.queue),
                **_compute_phases(self.compute),
                "cache_hit": asdict(Duration()),
                "cache_miss": asdict(Duration()),
            },
            "batch_stats": [
                {"batch_size": size, **_compute_phases(duration)}
                for size, duration in sorted(self._by_batch_size.items())
            ],
        }


def _compute_phases(compute: Duration) -> dict[str, Any]:
    """Copies to and from a device are part of a session's call, so they have no time apart."""
    copies = asdict(Duration(compute.count))
    return {"compute_input": copies, "compute_infer": asdict(compute), "compute_output": copies}
