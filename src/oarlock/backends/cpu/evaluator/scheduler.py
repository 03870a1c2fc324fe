"""Runs a segment on a team of threads.

`DONE` counts the finished tasks of all the jobs that ever ran in a job slot. A step may begin once it reaches
the sum of those before, so no thread leads another. Each worker slot has the same contiguous share of every
step, which keeps its rows in its own cache. It claims that share from the front in shrinking runs, and then
takes from the back of the others'.

A step ends when its tasks are done, not when its threads arrive, so a sleeping or descheduled worker that
has claimed nothing delays nobody. Such a worker may wake long after the job is over. It is then harmless:
steps have rising serial numbers, so its claims fail, and it reads the frame only while it holds a claim.
Once a run has failed or been interrupted, the tasks that are left are counted but not done.

A kernel may resume where its last call stopped: the first int64 of a slot's scratch is 0 at the slot's
first call in each step, and the scratch is left alone between its calls in that step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oarlock import lang
from oarlock.backends.cpu.evaluator.system import system
from oarlock.backends.cpu.evaluator.words import WORDS, follow, read, write
from oarlock.backends.cpu.kernel import fail
from oarlock.lang import Index, Ptr, Val, i64, loop, otherwise, register, when
from oarlock.program.records import (
    LINE,
    MOST_JOBS,
    MOST_THREADS,
    Activity,
    Block,
    Frame,
    JobSlot,
    Pool,
    Row,
    Segment,
    Status,
    Worker,
    WorkerSlot,
)

#: The work between two looks at whether to stop. On fresh pages it may take 100 times as long.
PIECE_CYCLES = 1 << 20
#: Long tasks, such as the tiles of a deep product, share what they read, so they come in larger pieces.
PIECE_TASKS, LONGEST_PIECE_CYCLES = 32, 1 << 25
_CLOCK_CYCLES = 1 << 18  # the work between two looks at the clock
_CALL_CYCLES = 200
_MOST_SLICES = 32  # of one share: anything finer is not worth stealing
_SLICE_BITS = _MOST_SLICES.bit_length()


class Role:
    """Of a thread that runs instructions. Inside a fork it has no helpers."""

    LEADER, CALLER_ALONE, WORKER_ALONE = range(3)


def define(module: lang.Module) -> None:
    with module.function("look_up", [WORDS]) as (frame,):
        _look_up(frame)
    with module.function("run_tasks", [WORDS, WORDS, WORDS, i64, i64, i64]) as arguments:
        _run_tasks(*arguments)
    with module.function("share", [WORDS, *[i64] * 7]) as (job, slot, workers, *step):
        _share(job, slot, workers, _Step(*step))
    with module.function("run_segment", [WORDS, WORDS, i64]) as arguments:
        _run_segment(*arguments)
    with module.function("serve", [WORDS]) as (worker,):
        _serve(worker)
    with module.function("start_workers", [WORDS, i64]) as arguments:
        _start_workers(*arguments)
    with module.function("stop_workers", [WORDS]) as (pool,):
        _stop_workers(pool)


def spend(frame: Ptr, role: Val, cycles: Index) -> None:
    """Counts work on the caller's thread, which now and then asks the host whether to go on."""
    with when(role != Role.WORKER_ALONE):
        frame[Frame.BUDGET] -= cycles
        with when(frame[Frame.BUDGET] < 0):
            lang.call("look_up", None, frame)


def _look_up(frame: Ptr) -> None:
    frame[Frame.BUDGET], deadline = _CLOCK_CYCLES, frame[Frame.DEADLINE]
    with when(lang.cycle_counter() > deadline):
        with when((deadline != 0) & (read(frame, Frame.STATUS) == 0)):
            with when(lang.call(frame[Frame.POLL], i64, frame) != 0):
                fail(frame, Status.INTERRUPTED)
        frame[Frame.DEADLINE] = lang.cycle_counter() + follow(frame, Frame.POOL)[Pool.POLL_TICKS]


def _row(segment: Ptr, step: Index) -> Ptr:
    return segment + Segment.ROWS + step * Row.WORDS


def _worker_slot(job: Ptr, slot: Index) -> Ptr:
    return job + JobSlot.WORKER_SLOTS + slot * LINE


def _job_slot(pool: Ptr, index: Index) -> Ptr:
    return pool + Pool.JOB_SLOTS + index * JobSlot.WORDS


def scratch_of(frame: Ptr, segment: Ptr, slot: Index) -> Ptr:
    offset = segment[Segment.SCRATCH_AT] + slot * segment[Segment.SCRATCH_BYTES]
    return lang.pointer_at(frame[segment[Segment.ARENA] + Block.ADDRESS] + offset, i64)


def _reset_scratch(frame: Ptr, segment: Ptr, slot: Index) -> None:
    with when(segment[Segment.SCRATCH_BYTES] > 0):
        scratch_of(frame, segment, slot)[0] = 0


def _run_tasks(frame: Ptr, row: Ptr, scratch: Ptr, role: Val, begin: Val, end: Val) -> None:
    arguments, piece = follow(frame, Frame.TABLE) + row[Row.ARGUMENTS], row[Row.PIECE]
    with loop(begin, end, piece) as first:
        with when(read(frame, Frame.STATUS) != 0):
            lang.ret()
        lang.call(row[Row.KERNEL], None, arguments, frame, first, lang.minimum(first + piece, end), scratch)
        spend(frame, role, row[Row.CYCLES] + _CALL_CYCLES)


def _stamp(frame: Ptr, row: Ptr) -> None:
    """Notes the time for a profile. Of the threads that share a step, the last to finish counts."""
    with when(frame[Frame.IS_PROFILED] != 0):
        (row + Row.ENDED_AT).atomic_update("max", lang.cycle_counter())


def _spin_until(ready: Callable[[], Val], pool: Ptr) -> Val:
    """Waits for `ready`, but not for long. Says whether it came."""
    came = register(ready())
    with when(~came.get()):
        deadline = lang.cycle_counter() + pool[Pool.SPIN_TICKS]
        with lang.while_loop(lambda: ~came.get() & (lang.cycle_counter() < deadline)):
            lang.spin_hint()
            came.set(ready())
    return came.get()


class _Step(NamedTuple):
    row: Index
    serial: Index
    start: Index  # what DONE is when it begins
    tasks: Index
    grain: Index


def _share(job: Ptr, slot: Val, workers: Val, step: _Step) -> None:
    """Does whatever is left of a step, beginning with the slot's own share."""
    has_begun = register(False)
    with loop(workers) as turn:
        with when(turn > 1), when(read(job, JobSlot.DONE) >= step.start + step.tasks):
            lang.ret()
        owner = lang.where(slot + turn < workers, slot + turn, slot + turn - workers)
        low, high = (lang.ceil_div(step.tasks * s, workers) for s in (owner, owner + 1))
        finished = register(0)
        with _claims(_worker_slot(job, owner) + WorkerSlot.CLAIMS, step, high - low, turn == 0) as (
            begin,
            end,
        ):
            frame = follow(job, JobSlot.FRAME)
            segment = follow(frame, Frame.SEGMENT)
            with when(~has_begun.get()):
                _reset_scratch(frame, segment, slot)
            has_begun.set(True)
            row, scratch = _row(segment, step.row), scratch_of(frame, segment, slot)
            role = lang.where(slot == 0, lang.const(Role.LEADER, i64), Role.WORKER_ALONE)
            lang.call("run_tasks", None, frame, row, scratch, role, low + begin, low + end)
            finished.set(finished.get() + end - begin)
        with when(finished.get() > 0):
            frame = follow(job, JobSlot.FRAME)
            _stamp(frame, _row(follow(frame, Frame.SEGMENT), step.row))
            # A thief may have pulled the slot's line away. It comes back while DONE's line does.
            _worker_slot(job, slot).prefetch(write=True)
            before = (job + JobSlot.DONE).atomic_add(finished.get())
            with when(before + finished.get() == step.start + step.tasks):
                lang.ret()


@contextmanager
def _claims(word: Ptr, step: _Step, length: Index, from_front: Val | bool) -> Iterator[tuple[Index, Index]]:
    """Runs the body on each range of a share that this thread wins: half of what is left, each time.

    The word holds a step's serial number, and how many slices of the share are gone at its front and back.
    """
    width = lang.maximum(lang.ceil_div(length, _MOST_SLICES), 1)
    slices, untouched = lang.ceil_div(length, width), step.serial << 2 * _SLICE_BITS
    with lang.forever():
        seen = word.atomic_load()
        state = lang.maximum(seen, untouched)
        front, back = (state >> _SLICE_BITS) % (1 << _SLICE_BITS), slices - state % (1 << _SLICE_BITS)
        lang.break_if((state >> 2 * _SLICE_BITS != step.serial) | (front >= back))
        half = (back - front) >> 1
        count = back - front - lang.where(half * width < step.grain, 0, half)
        first = lang.where(from_front, front, back - count)
        with when(
            word.compare_exchange(seen, state + lang.where(from_front, count << _SLICE_BITS, count)) == seen
        ):
            yield first * width, lang.minimum((first + count) * width, length)
            lang.break_if(count == back - front)


def _run_segment(frame: Ptr, segment: Ptr, role: Val) -> None:
    """On the calling thread, with help if it is wanted and a job slot is free."""
    pool, free, steps = follow(frame, Frame.POOL), register(MOST_JOBS), segment[Segment.STEPS]
    latest = register(0)
    with when(frame[Frame.IS_PROFILED] != 0):
        latest.set(lang.cycle_counter())
    with when((segment[Segment.WORKERS] > 1) & (role == Role.LEADER)):
        free.set(0)
        with lang.while_loop(lambda: free.get() < MOST_JOBS):
            lang.break_if((_job_slot(pool, free.get()) + JobSlot.TAKEN).compare_exchange(0, 1) == 0)
            free.set(free.get() + 1)
    with when(free.get() < MOST_JOBS):
        with when(read(pool, Pool.JOB_SLOTS_USED) <= free.get()):
            (pool + Pool.JOB_SLOTS_USED).atomic_update("max", free.get() + 1)
        _run_together(frame, segment, pool, _job_slot(pool, free.get()))
    with otherwise(), loop(steps) as step:
        _run_alone(frame, segment, _row(segment, step), role)
    with when(frame[Frame.IS_PROFILED] != 0), loop(steps) as step:
        row = _row(segment, step)
        ended_at = lang.maximum(row[Row.ENDED_AT], latest.get())
        row[Row.TICKS] += ended_at - latest.get()
        row[Row.CALLS] += 1
        latest.set(ended_at)


def _run_alone(frame: Ptr, segment: Ptr, row: Ptr, role: Index) -> None:
    _reset_scratch(frame, segment, 0)
    lang.call("run_tasks", None, frame, row, scratch_of(frame, segment, 0), role, 0, row[Row.TASKS])
    _stamp(frame, row)


def _run_together(frame: Ptr, segment: Ptr, pool: Ptr, job: Ptr) -> None:
    """A step with one grain of tasks or less is the caller's alone, and counts as one task."""
    steps, workers = segment[Segment.STEPS], segment[Segment.WORKERS]
    with when(frame[Frame.SEGMENT] != segment.address()):  # an unchanged line stays in the workers' caches
        frame[Frame.SEGMENT] = segment.address()
    serial = job[JobSlot.STEPS_SO_FAR] + 1
    done, published = register(read(job, JobSlot.DONE)), register(read(job, JobSlot.DONE))

    def post(field: Index, value: Index) -> None:
        with when(read(job, field) != value):
            write(job, field, value)

    with loop(steps) as step:
        post(JobSlot.TASKS + step, _row(segment, step)[Row.TASKS])
        post(JobSlot.GRAINS + step, _row(segment, step)[Row.GRAIN])
    for field, value in (
        (JobSlot.STEPS, steps),
        (JobSlot.WORKERS, workers),
        (JobSlot.FRAME, frame.address()),
        (JobSlot.START, done.get()),
        (JobSlot.VACANCIES, workers - 1),
        (JobSlot.OPENED, serial),
    ):
        write(job, field, value)

    with loop(steps) as step:
        start, row = done.get(), _row(segment, step)
        tasks, grain = row[Row.TASKS], row[Row.GRAIN]
        with when(read(job, JobSlot.VACANCIES) > 0):
            _wake(pool, (job + JobSlot.VACANCIES).atomic_update("xchg", 0))
        with when(tasks <= grain):
            _run_alone(frame, segment, row, Role.LEADER)
            done.set(start + 1)
        with otherwise():
            with when(published.get() != start):
                write(job, JobSlot.DONE, start)
            lang.call("share", None, job, 0, workers, *_Step(step, serial + step, start, tasks, grain))
            _await_stragglers(frame, pool, lambda: read(job, JobSlot.DONE) >= start + tasks)
            done.set(start + tasks)
            published.set(start + tasks)
    job[JobSlot.STEPS_SO_FAR] += steps
    write(job, JobSlot.DONE, done.get())
    write(job, JobSlot.OPENED, 0)
    write(job, JobSlot.TAKEN, 0)


def _await_stragglers(frame: Ptr, pool: Ptr, ready: Callable[[], Val]) -> None:
    """After a long wait the straggler has probably lost its core, so napping offers it this one."""
    with when(~_spin_until(ready, pool)), lang.while_loop(lambda: ~ready()):
        system().nap()
        lang.call("look_up", None, frame)


def _wake(pool: Ptr, count: Val) -> None:
    """Raises the wake counter, and wakes sleepers until `count` workers are on their way."""
    (pool + Pool.WAKE_COUNTER).atomic_add(1, "seq_cst")
    index, wanted = register(0), register(count)
    with lang.while_loop(lambda: (wanted.get() > 0) & (index.get() < read(pool, Pool.WORKER_COUNT))):
        worker = pool + Pool.WORKERS + index.get() * LINE
        activity = worker + Worker.ACTIVITY
        seen = activity.atomic_load("seq_cst")
        with when(seen == Activity.ASLEEP):
            with when(activity.compare_exchange(Activity.ASLEEP, Activity.LOOKING) == Activity.ASLEEP):
                system().wake(activity)
        wanted.set(wanted.get() - lang.cast(seen != Activity.BUSY, i64))
        index.set(index.get() + 1)


def _start_workers(pool: Ptr, count: Val) -> None:
    """Starts threads until there are this many, or the system refuses one. Callers must take turns."""
    with loop(read(pool, Pool.WORKER_COUNT), lang.minimum(count, MOST_THREADS)) as index:
        worker = pool + Pool.WORKERS + index * LINE
        worker[Worker.POOL], worker[Worker.INDEX] = pool.address(), index
        worker[Worker.THREAD] = system().start_thread("serve", worker)
        with when(worker[Worker.THREAD] == 0):
            lang.ret()
        write(pool, Pool.WORKER_COUNT, index + 1)


def _stop_workers(pool: Ptr) -> None:
    """Ends every thread of a pool in which nothing runs."""
    write(pool, Pool.IS_STOPPING, 1)
    _wake(pool, count := pool[Pool.WORKER_COUNT])
    with loop(count) as index:
        system().join_thread(pool[Pool.WORKERS + index * LINE + Worker.THREAD])
    pool[Pool.WORKER_COUNT] = pool[Pool.IS_STOPPING] = 0


def _serve(worker: Ptr) -> None:
    """Visits every job slot each time the wake counter rises. Spins for a while after that, then sleeps."""
    pool, activity = follow(worker, Worker.POOL), worker + Worker.ACTIVITY
    counter = pool + Pool.WAKE_COUNTER
    with lang.float_mode(), lang.forever():
        seen, jobs = counter.atomic_load(), read(pool, Pool.JOB_SLOTS_USED)
        lang.break_if(read(pool, Pool.IS_STOPPING) != 0)
        with loop(jobs) as turn:
            _visit(worker, _job_slot(pool, lang.divide_index(worker[Worker.INDEX] + turn, jobs)[1]))
        with when(~_spin_until(lambda: counter.atomic_load() != seen, pool)):
            activity.atomic_store(Activity.ASLEEP, "seq_cst")
            with when(counter.atomic_load("seq_cst") != seen):  # it has risen after all
                activity.atomic_store(Activity.LOOKING)
            with lang.while_loop(lambda: activity.atomic_load() == Activity.ASLEEP):
                system().sleep(activity, Activity.ASLEEP)


def _visit(worker: Ptr, job: Ptr) -> None:
    """Takes a free worker slot, the same one as last time if it can, and helps until the job ends."""
    opened, workers = read(job, JobSlot.OPENED), read(job, JobSlot.WORKERS)
    turn = register(0)
    with lang.while_loop(lambda: (opened != 0) & (turn.get() < workers - 1)):
        slot = 1 + lang.divide_index(worker[Worker.INDEX] + turn.get(), workers - 1)[1]
        with when((_worker_slot(job, slot) + WorkerSlot.OCCUPIED).compare_exchange(0, 1) == 0):
            write(worker, Worker.ACTIVITY, Activity.BUSY)
            gave_up = _help(follow(worker, Worker.POOL), job, opened, slot, workers)
            write(worker, Worker.ACTIVITY, Activity.LOOKING)
            write(_worker_slot(job, slot), WorkerSlot.OCCUPIED, 0)
            with when(gave_up):
                (job + JobSlot.VACANCIES).atomic_add(1)
            lang.break_if(True)
        turn.set(turn.get() + 1)


def _help(pool: Ptr, job: Ptr, opened: Val, slot: Index, workers: Val) -> Val:
    """Follows the job step by step. Says whether it left early because a step was long in coming."""
    steps, done = read(job, JobSlot.STEPS), register(read(job, JobSlot.START))
    index, gave_up = register(0), register(False)
    with lang.while_loop(lambda: (index.get() < steps) & ~gave_up.get()):
        step, start = index.get(), done.get()
        tasks, grain = read(job, JobSlot.TASKS + step), read(job, JobSlot.GRAINS + step)
        lang.break_if(read(job, JobSlot.OPENED) != opened)  # else all that was read belongs to this job
        with when(tasks > grain):
            gave_up.set(~_spin_until(lambda: read(job, JobSlot.DONE) >= start, pool))
            with when(~gave_up.get()):
                lang.call("share", None, job, slot, workers, *_Step(step, opened + step, start, tasks, grain))
        done.set(start + lang.where(tasks > grain, tasks, 1))
        index.set(step + 1)
    return gave_up.get()
