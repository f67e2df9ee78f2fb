"""The order of a window's calls, and what follows when one fails."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ortcore.errors import EPFail
from ortcore_cluster.calls import Lost, NoRoom
from ortcore_cluster.jobs.compute.faults import JobError, Killed
from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.jobs.compute.results import SHARD_BYTES, Results
from ortcore_cluster.jobs.compute.stages import RunModel, Stages
from ortcore_cluster.jobs.inputs.source import Rows
from ortcore_cluster.worker import is_lack_of_memory

_AGAIN = "The next run of the job tries it again."


class Call(NamedTuple):
    """A call of the model, or of the hook before it, for some of a window's rows."""

    is_model: bool
    rows: tuple[int, ...]


class Window:
    def __init__(
        self, plan: Plan, run: RunModel, rows: Rows, results: Results, fatal: Collection[Call] = ()
    ) -> None:
        """The `fatal` calls are not made again: they count as having failed."""
        self._plan, self._rows, self._results, self._fatal = plan, rows, results, fatal
        self._stages = Stages(plan, run, rows, results)
        # How many calls of the model have succeeded.
        self.batches = 0

    def calls(self) -> Iterator[Call | None]:
        """Gives each call before it is made, and None when some more rows are settled."""
        plan, stages, count = self._plan, self._stages, self._rows.count
        step = plan.batch_size if plan.recipe.before else max(count, 1)
        for start in range(0, count, step):
            span = range(start, min(start + step, count))
            rows = [at for at in span if at not in self._rows.faults]
            if rows and plan.recipe.before:
                yield from self._attempt(Call(False, tuple(rows)))
            elif rows:
                stages.prepare(rows)
            # A hook may make images of paths, so what it makes does not pile up.
            if stages.ready_bytes > SHARD_BYTES or span.stop == count:
                for batch in plan.feeds.batches(stages.ready, plan.batch_size):
                    if self._results.wants(batch):
                        yield from self._attempt(Call(True, tuple(batch)))
                        self._results.settle(batch)
                        yield None
                stages.forget_ready()
        yield None

    def _attempt(self, call: Call) -> Iterator[Call]:
        yield call
        error = self._error_of(call)
        if is_lack_of_memory(error):  # It may have been brief, and the batch should stay whole.
            yield call
            error = self._error_of(call)
        if error is None:
            return
        is_workers_fault = isinstance(error, Killed) or is_lack_of_memory(error)
        yield from self._halve(call, error)
        if is_workers_fault and call.is_model and self._plan.mixes_rows:
            self._results.provisional.update(call.rows)
            # With no row to blame, the halves' results are not those of the job.
            if self._results.errors.keys().isdisjoint(call.rows):
                for at in call.rows:
                    self._fail(at, error)

    def _halve(self, call: Call, error: Exception) -> Iterator[Call]:
        """A row gets an error only when it has failed alone."""
        if len(call.rows) == 1:
            self._fail(call.rows[0], error)
            return
        middle = len(call.rows) // 2
        for rows in (call.rows[:middle], call.rows[middle:]):
            yield (half := call._replace(rows=rows))
            if half_error := self._error_of(half):
                yield from self._halve(half, half_error)

    def _error_of(self, call: Call) -> Exception | None:
        if call in self._fatal:
            return Killed()
        try:
            (self._stages.infer if call.is_model else self._stages.prepare)(call.rows)
        except (JobError, Lost, NoRoom, EPFail):
            raise
        except Exception as error:
            return _without_frames(error)
        self.batches += call.is_model
        return None

    def _fail(self, at: int, error: Exception) -> None:
        message = str(error) or type(error).__name__
        if isinstance(error, Killed):
            message = f"The row killed its worker, or took it past the timeout, twice. {_AGAIN}"
        elif is_lack_of_memory(error):
            message = f"The worker lacked memory: {message.rstrip('.')}. {_AGAIN}"
        if message.endswith(_AGAIN):
            self._results.provisional.add(at)
        self._results.fail(at, message)


def _without_frames(error: Exception) -> Exception:
    """A traceback would keep the failed call's tensors in memory while the halves run."""
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__ = None
        cause = cause.__cause__ or cause.__context__
    return error
