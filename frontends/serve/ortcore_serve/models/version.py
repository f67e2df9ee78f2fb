"""One loaded version of a model."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ortcore_serve.log import logger
from ortcore_serve.models.runner import Runner
from ortcore_serve.models.scheduler import Scheduler
from ortcore_serve.options import ServerOptions
from ortcore_serve.statistics import Statistics

_PROBE_EVERY_SECONDS = 1
# A probe that takes longer is planning the model again, since no replica is left.
_PROBE_SECONDS = 3


class ModelVersion:
    def __init__(
        self, name: str, number: str, runner: Runner, statistics: Statistics, options: ServerOptions
    ) -> None:
        self.name, self.number = name, number
        self.signature = runner.signature
        self.statistics = statistics
        self.scheduler = Scheduler(runner, statistics, options)
        self.is_ready = True
        self.batching = f"off: {runner.why_not_batched}" if runner.why_not_batched else "on"
        self._runner = runner
        self._watcher = asyncio.create_task(self._watch_cluster()) if runner.is_remote else None
        if not runner.is_remote:
            self.scheduler.set_concurrency(runner.health()[0])

    @classmethod
    async def load(
        cls, name: str, number: str, path: Path, statistics: Statistics, options: ServerOptions
    ) -> Self:
        runner = await asyncio.to_thread(Runner, path, options)
        # Graphs have cycles, and a busy server may not reach a full collection for a long time.
        gc.collect()
        return cls(name, number, runner, statistics, options)

    async def retire(self) -> None:
        """Answer what was accepted, then free the model."""
        await self.scheduler.drain()
        if self._watcher:
            self._watcher.cancel()
        await asyncio.to_thread(self._runner.close)
        gc.collect()

    async def _watch_cluster(self) -> None:
        """Readiness, and the number of calls at once, follow the nodes that leave and join."""
        # A thread of its own, since a probe may wait a long time for nodes.
        thread, loop = ThreadPoolExecutor(1, "ortcore-probe"), asyncio.get_running_loop()
        while True:
            probe = loop.run_in_executor(thread, self._runner.health)
            await asyncio.wait([probe], timeout=_PROBE_SECONDS)
            if not probe.done():
                self._set_fault("no replica is running")
            calls, fault = await probe
            self._set_fault(fault)
            self.scheduler.set_concurrency(calls)
            await asyncio.sleep(_PROBE_EVERY_SECONDS)

    def _set_fault(self, fault: str) -> None:
        if fault and self.is_ready:
            logger.error("Model %r cannot answer: %s", self.name, fault)
        elif not fault and not self.is_ready:
            logger.info("Model %r can answer again.", self.name)
        self.is_ready = not fault
