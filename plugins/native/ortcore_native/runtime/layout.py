"""The tables that Python writes and the driver reads. Every field is an int64."""

import enum


class Op(enum.IntEnum):
    """An instruction is its number, then its operands: registers, except those in brackets."""

    DONE = 0
    # result, a, b. The first two fail on overflow. Division rounds down, and by zero gives zero.
    ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, EQUAL = range(1, 8)
    MOVE = 8  # result, source
    CHECK = 9  # a value that must not be zero
    LOAD = 10  # result, address, [bytes, negative for a signed integer]
    STORE = 11  # address, value, [bytes]
    ALLOCATE = 12  # result, the first of a slot's two registers, bytes
    # Read a contiguous NumPy array's address and sizes into consecutive registers.
    BIND = 13  # first result, [position in the tuple of arrays], dtype, [rank]
    LAUNCH = 14  # kernel, tasks, work, scratch address, scratch bytes, [count], arguments...
    JUMP_UNLESS = 15  # condition, [destination]
    # Return to Python, which makes outputs and resumes with them as the tuple of arrays.
    YIELD = 16
    # Jump back. It counts as work, so that even an empty loop pauses.
    REPEAT = 17  # [destination]


class Header(enum.IntEnum):
    """A workspace's first registers."""

    RESUME_AT = 0
    CODE = enum.auto()
    POOL = enum.auto()
    DISPATCH = enum.auto()
    THREADS = enum.auto()
    # After this much work the driver returns, so that Python can see a stop or a signal.
    WORK_BETWEEN_PAUSES = enum.auto()
    ALLOCATE = enum.auto()
    FREE = enum.auto()
    ALIGNMENT = enum.auto()
    ARRAY_TYPE = enum.auto()
    # Where the driver packs a kernel's arguments.
    ARGUMENTS = enum.auto()


# The pool's fields that different threads write lie in different cache lines.
LINE = 16


class Pool(enum.IntEnum):
    WORKERS = 0
    ACQUIRE_LOCK, RELEASE_LOCK = 1, 2
    # A lock that is never free: waiting for it with a timeout is a short sleep.
    HELD_LOCK = 3
    # The calls that are running, and whether one of them is using the workers.
    CALLERS, BUSY = LINE, LINE + 1
    # The current job's number, or zero between jobs, and the job.
    JOB, KERNEL, ARGUMENTS, THREADS, CHUNK, SCRATCH, SCRATCH_BYTES = range(2 * LINE, 2 * LINE + 7)
    LAST_JOB = LINE + 2
    # The workers inside the job, and whether any task failed.
    JOINED, FAILED = 3 * LINE, 3 * LINE + 1
    # Then two lines for each thread, of which the first is the caller's.
    RECORDS = 4 * LINE


class Thread(enum.IntEnum):
    # Its share of the job's tasks, from which others take once theirs is done.
    NEXT, END = 0, 1
    ASLEEP, LOCK, POOL, NUMBER = range(LINE, LINE + 4)
    SIZE = 2 * LINE
