"""The records that Python and the native scheduler share. Each is an array of int64 words."""

LINE = 16  # words that different threads write lie 128 bytes apart: cache lines are prefetched in pairs
MOST_THREADS = 256
MOST_STEPS = 4096  # in one job
MOST_JOBS = 16  # callers beyond this many at once run alone


class Row:
    """One step of a plan's table. No claim is for fewer than GRAIN tasks, unless a share is that small."""

    KERNEL, ARGUMENTS, TASKS, GRAIN, WORDS = range(5)


class Job:
    """One native call. STAMPS, unless 0, points to where the time is noted before and after each step."""

    POOL, TABLE, STEPS, SEATS, SCRATCH_BYTES, SCRATCH, STAMPS, BASES = range(8)


class Seat:
    """A thread's place in a job. The caller has seat 0."""

    CLAIMS, OCCUPIED = range(2)


class Bench:
    """Where a job meets its workers. OPENED is the serial number of its first step, and 0 between jobs."""

    TAKEN, STEPS_SO_FAR = range(2)
    OPENED, START, STEPS, SEAT_COUNT, JOB = range(LINE, LINE + 5)
    VACANCIES = 2 * LINE
    DONE = 3 * LINE
    SEATS = 4 * LINE
    TASKS = SEATS + MOST_THREADS * LINE
    GRAINS = TASKS + MOST_STEPS
    WORDS = GRAINS + MOST_STEPS


class State:
    """What a worker is doing."""

    LOOKING, BUSY, ASLEEP = range(3)


class Worker:
    """A thread of the pool. It sleeps by acquiring LOCK, which is otherwise always held."""

    POOL, INDEX, LOCK, STATE = range(4)


class Pool:
    """All that workers read when they hold no claim. It is never freed."""

    PATIENCE_TICKS, NAP_LOCK, WORKER_COUNT, BENCHES_USED = range(4)
    BELL = LINE
    WORKERS = 2 * LINE
    BENCHES = WORKERS + MOST_THREADS * LINE
    WORDS = BENCHES + MOST_JOBS * Bench.WORDS
