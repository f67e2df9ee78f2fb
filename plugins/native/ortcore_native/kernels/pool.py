"""The thread pool's machine code. Workers spin for a moment after a job, and then sleep."""

from typing import NamedTuple

from ortcore_native.language import I64, Builder, Pointer, Routine, Value, maximum, minimum
from ortcore_native.runtime.layout import Pool, Thread

# A pause takes 10 to 40 ns, so a worker sleeps after about half a millisecond without a job.
_SPINS = 20_000
# Each thread's share is taken in about this many pieces, so that others can help with its end.
_CHUNKS = 8
_FOREVER, _NAP_MICROSECONDS = -1, 50


def _record(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * Thread.SIZE + Pool.RECORDS)


def _run_tasks(k: Builder, pool: Pointer, number: Value) -> None:
    """Run this thread's share, and then what is left of the others'."""
    kernel = Routine(k, pool[Pool.KERNEL], Pointer.at(pool[Pool.ARGUMENTS], I64))
    threads, chunk = pool[Pool.THREADS], pool[Pool.CHUNK]
    scratch = pool[Pool.SCRATCH] + number * pool[Pool.SCRATCH_BYTES]
    for turn in k.range(threads):
        share = _record(pool, (number + turn) % threads)
        end = share[Thread.END]
        with k.loop() as loop:
            first = (share + Thread.NEXT).atomic("add", chunk)
            loop.end_if(first >= end)
            with k.when(kernel(first, minimum(first + chunk, end), scratch) != 0):
                (pool + Pool.FAILED).atomic("xchg", 1)


def dispatch(k: Builder) -> None:
    """Run a kernel's tasks on up to `threads` threads. Returns nonzero if one failed."""
    pool = k.arguments
    kernel, arguments, tasks, threads, scratch, scratch_bytes = k.parameters
    # Cores that other calls are using have no time for workers.
    idle = (pool + Pool.WORKERS).atomic_load() + 2 - (pool + Pool.CALLERS).atomic_load()
    threads = minimum(minimum(threads, tasks), idle)
    alone = k.variable(threads <= 1)
    with k.when(~alone.value):
        alone.value = (pool + Pool.BUSY).atomic("xchg", 1) != 0
    with k.when(alone.value):
        k.finish(Routine(k, kernel, Pointer.at(arguments, I64))(0, tasks, scratch))

    pool[Pool.KERNEL], pool[Pool.ARGUMENTS], pool[Pool.THREADS] = kernel, arguments, threads
    pool[Pool.SCRATCH], pool[Pool.SCRATCH_BYTES] = scratch, scratch_bytes
    share = (tasks + threads - 1) // threads
    pool[Pool.CHUNK] = maximum((share + _CHUNKS - 1) // _CHUNKS, 1)
    for number in k.range(threads):
        record = _record(pool, number)
        record[Thread.NEXT], record[Thread.END] = (
            number * share,
            minimum((number + 1) * share, tasks),
        )
    pool[Pool.LAST_JOB] = job = pool[Pool.LAST_JOB] + 1
    (pool + Pool.JOB).atomic("xchg", job)
    for number in k.range(1, threads):
        asleep = _record(pool, number) + Thread.ASLEEP
        with k.when(asleep.atomic_load() != 0), k.when(asleep.atomic("xchg", 0) != 0):
            k.call(pool[Pool.RELEASE_LOCK], _record(pool, number)[Thread.LOCK])

    _run_tasks(k, pool, k.constant(0))
    # No worker joins from here on, so only those with a task in hand are waited for.
    (pool + Pool.JOB).atomic("xchg", 0)
    waited = k.variable(0)
    with k.loop() as loop:
        loop.end_if((pool + Pool.JOINED).atomic_load() == 0)
        k.pause()
        waited.value += 1
        with k.when(waited.value > _SPINS):  # The worker may have lost its core.
            k.call(pool[Pool.ACQUIRE_LOCK], pool[Pool.HELD_LOCK], _NAP_MICROSECONDS, 0)
    failed = pool[Pool.FAILED]
    with k.when(failed != 0):
        pool[Pool.FAILED] = 0
    (pool + Pool.BUSY).atomic("xchg", 0)
    k.finish(failed)


class Team(NamedTuple):
    """For a task that shares out its own steps. While the pool is busy, it takes them alone."""

    dispatch: Value
    pool: Value
    threads: Value

    def run(self, k: Builder, routine: Routine, tasks: Value, shared: Pointer) -> None:
        """`routine` is written as a kernel, and finds `shared` as its scratch memory."""
        for is_alone in k.either(self.threads == 1):
            if is_alone:
                routine(0, tasks, shared)
            else:
                dispatcher = Routine(k, self.dispatch, Pointer.at(self.pool, I64))
                dispatcher(routine.function, routine.arguments, tasks, self.threads, shared, 0)


def work(k: Builder) -> None:
    """A worker's whole life. Its one argument is its record in the pool."""
    record = k.arguments
    pool, number = Pointer.at(record[Thread.POOL], I64), record[Thread.NUMBER]
    seen, spins = k.variable(0), k.variable(_SPINS)
    with k.loop():
        job = (pool + Pool.JOB).atomic_load()
        with k.when((job != 0) & (job != seen.value)):
            seen.value = job
            (pool + Pool.JOINED).atomic("add", 1)
            is_open = (pool + Pool.JOB).atomic_load() == job
            with k.when(is_open), k.when(number < pool[Pool.THREADS]):
                _run_tasks(k, pool, number)
                spins.value = 0
            (pool + Pool.JOINED).atomic("add", -1)
        k.pause()
        spins.value += 1
        with k.when(spins.value > _SPINS):
            # A job that starts just now runs without this worker, and the next one wakes it.
            (record + Thread.ASLEEP).atomic("xchg", 1)
            k.call(pool[Pool.ACQUIRE_LOCK], record[Thread.LOCK], _FOREVER, 0)
            spins.value = 0
