"""The native code that runs a table of steps on a team of threads, written in the kernel language.

`DONE` counts the finished tasks of all the jobs that ever ran on a bench. A step may begin once it reaches
the sum of those before, so no thread leads another. Each seat has the same contiguous share of every step,
which keeps its rows in its own cache. It claims that share from the front in shrinking runs, and then takes
from the back of the others'.

A step ends when its tasks are done, not when its threads arrive, so a sleeping or descheduled worker that
has claimed nothing delays nobody. Such a worker may wake long after the job is over. It is then harmless:
steps have rising serial numbers, so its claims fail, and it reads the job only while it holds a claim.

A kernel may resume where its last call stopped: the first int64 of a seat's scratch is 0 at the seat's
first call in each step, and the scratch is left alone between its calls in that step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from oarlock import lang
from oarlock.backends.cpu.isa import Isa
from oarlock.lang import Index, Ptr, Val, i32, i64, loop, register, when
from oarlock.program.records import (
    LINE,
    MOST_JOBS,
    Bench,
    Job,
    Pool,
    Row,
    Seat,
    State,
    Worker,
)

_WORDS = lang.Pointer(i64)
_NAP_MICROSECONDS = 50
_MOST_SLICES = 32  # of one share: anything finer is not worth stealing
_SLICE_BITS = _MOST_SLICES.bit_length()


def write_scheduler(isa: Isa) -> str:
    """A module with `run(job)` for callers, `serve(worker)` for worker threads, and the clock `ticks()`."""
    module = lang.Module(isa)
    with module.function("share", [_WORDS, *[i64] * 7]) as (bench, seat, seats, *step):
        _share(bench, seat, seats, _Step(*step))
    with module.function("ticks", [], i64):
        lang.ret(lang.cycle_counter())
    with module.function("run", [_WORDS], i64) as (job,):
        _run(job)
    with module.function("serve", [_WORDS]) as (worker,):
        _serve(worker)
    return module.text()


def _follow(record: Ptr, field: Index) -> Ptr:
    return lang.pointer_at(record[field], i64)


def _read(record: Ptr, field: Index) -> Val:
    return (record + field).atomic_load()


def _write(record: Ptr, field: Index, value: Index) -> None:
    (record + field).atomic_store(value)


def _row(job: Ptr, step: Index) -> Ptr:
    return _follow(job, Job.TABLE) + step * Row.WORDS


def _seat(bench: Ptr, seat: Index) -> Ptr:
    return bench + Bench.SEATS + seat * LINE


def _scratch(job: Ptr, seat: Index) -> Ptr:
    return lang.pointer_at(job[Job.SCRATCH] + seat * job[Job.SCRATCH_BYTES], i64)


def _reset_scratch(job: Ptr, seat: Index) -> None:
    with when(job[Job.SCRATCH_BYTES] > 0):
        _scratch(job, seat)[0] = 0


def _run_tasks(job: Ptr, step: Index, seat: Index, begin: Index, end: Index) -> None:
    row = _row(job, step)
    arguments = _follow(job, Job.TABLE) + row[Row.ARGUMENTS]
    lang.call(row[Row.KERNEL], None, arguments, job + Job.BASES, begin, end, _scratch(job, seat))


def _spin_until(ready: Callable[[], Val], pool: Ptr) -> Val:
    """Waits for `ready`, but no longer than the pool's patience. Says whether it came."""
    deadline, came = lang.cycle_counter() + pool[Pool.PATIENCE_TICKS], register(False)
    with lang.forever():
        came.set(ready())
        lang.break_if(came.get())
        lang.break_if(lang.cycle_counter() > deadline)
        lang.spin_hint()
    return came.get()


class _Step(NamedTuple):
    row: Index
    serial: Index
    start: Index  # what DONE is when it begins
    tasks: Index
    grain: Index


def _share(bench: Ptr, seat: Val, seats: Val, step: _Step) -> None:
    """Does whatever is left of a step, beginning with the seat's own share."""
    has_begun = register(False)
    with loop(seats) as turn:
        with when(turn > 1), when(_read(bench, Bench.DONE) >= step.start + step.tasks):
            lang.ret()
        owner = lang.where(seat + turn < seats, seat + turn, seat + turn - seats)
        low, high = (lang.ceil_div(step.tasks * s, seats) for s in (owner, owner + 1))
        finished = register(0)
        with _claims(_seat(bench, owner) + Seat.CLAIMS, step, high - low, turn == 0) as (begin, end):
            job = _follow(bench, Bench.JOB)
            with when(~has_begun.get()):
                _reset_scratch(job, seat)
            has_begun.set(True)
            _run_tasks(job, step.row, seat, low + begin, low + end)
            finished.set(finished.get() + end - begin)
        with when(finished.get() > 0):
            _stamp(_follow(bench, Bench.JOB), step.row + 1)
            # A thief may have pulled the seat's line away. It comes back while DONE's line does.
            _seat(bench, seat).prefetch(write=True)
            before = (bench + Bench.DONE).atomic_add(finished.get())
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


def _run(job: Ptr) -> None:
    """Runs the job on the calling thread, with help if a bench is free. Returns the failed step + 1, or 0."""
    pool, free, failed = _follow(job, Job.POOL), register(MOST_JOBS), register(0)
    with when(job[Job.SEATS] > 1):
        free.set(0)
        with lang.while_loop(lambda: free.get() < MOST_JOBS):
            lang.break_if((_bench(pool, free.get()) + Bench.TAKEN).compare_exchange(0, 1) == 0)
            free.set(free.get() + 1)
    with lang.float_mode():
        _stamp(job, 0)
        with when(free.get() < MOST_JOBS):
            with when(_read(pool, Pool.BENCHES_USED) <= free.get()):
                (pool + Pool.BENCHES_USED).atomic_update("max", free.get() + 1)
            _run_together(job, pool, _bench(pool, free.get()))
            failed.set(lang.where(job[Job.BASES] != 0, job[Job.STEPS], 0))
        with lang.otherwise():
            failed.set(_run_alone(job))
    lang.ret(failed.get())


def _bench(pool: Ptr, index: Index) -> Ptr:
    return pool + Pool.BENCHES + index * Bench.WORDS


def _stamp(job: Ptr, index: Index) -> None:
    """Notes the time for a profile. Of the threads that share a step, the last to finish counts."""
    with when(job[Job.STAMPS] != 0):
        (_follow(job, Job.STAMPS) + index).atomic_update("max", lang.cycle_counter())


def _run_whole(job: Ptr, step: Index) -> None:
    tasks = _row(job, step)[Row.TASKS]
    with when(tasks > 0):
        _reset_scratch(job, 0)
        _run_tasks(job, step, 0, 0, tasks)
    _stamp(job, step + 1)


def _run_alone(job: Ptr) -> Val:
    """Stops after the first step that fails."""
    step = register(0)
    with lang.while_loop(lambda: (step.get() < job[Job.STEPS]) & (job[Job.BASES] == 0)):
        _run_whole(job, step.get())
        step.set(step.get() + 1)
    return lang.where(job[Job.BASES] != 0, step.get(), 0)


def _run_together(job: Ptr, pool: Ptr, bench: Ptr) -> None:
    """A step with one grain of tasks or less is the caller's alone, and counts as one task."""
    steps, seats, serial = job[Job.STEPS], job[Job.SEATS], bench[Bench.STEPS_SO_FAR] + 1
    done, published = register(_read(bench, Bench.DONE)), register(_read(bench, Bench.DONE))

    def post(field: Index, value: Index) -> None:
        with when(_read(bench, field) != value):  # an unchanged line stays in the workers' caches
            _write(bench, field, value)

    with loop(steps) as step:
        post(Bench.TASKS + step, _row(job, step)[Row.TASKS])
        post(Bench.GRAINS + step, _row(job, step)[Row.GRAIN])
    for field, value in (
        (Bench.STEPS, steps),
        (Bench.SEAT_COUNT, seats),
        (Bench.JOB, job.address()),
        (Bench.START, done.get()),
        (Bench.VACANCIES, seats - 1),
        (Bench.OPENED, serial),
    ):
        _write(bench, field, value)

    with loop(steps) as step:
        start, tasks, grain = done.get(), _row(job, step)[Row.TASKS], _row(job, step)[Row.GRAIN]
        with when(_read(bench, Bench.VACANCIES) > 0):
            _summon(pool, (bench + Bench.VACANCIES).atomic_update("xchg", 0))
        with when(tasks <= grain):
            _run_whole(job, step)
            done.set(start + 1)
        with lang.otherwise():
            with when(published.get() != start):
                _write(bench, Bench.DONE, start)
            lang.call("share", None, bench, 0, seats, *_Step(step, serial + step, start, tasks, grain))
            _await_stragglers(pool, lambda: _read(bench, Bench.DONE) >= start + tasks)
            done.set(start + tasks)
            published.set(start + tasks)
    bench[Bench.STEPS_SO_FAR] += steps
    _write(bench, Bench.DONE, done.get())
    _write(bench, Bench.OPENED, 0)
    _write(bench, Bench.TAKEN, 0)


def _await_stragglers(pool: Ptr, ready: Callable[[], Val]) -> None:
    """After a long wait the straggler has probably lost its core, so napping offers it this one."""
    with when(~_spin_until(ready, pool)):
        with lang.while_loop(lambda: ~ready()):
            never_released = pool[Pool.NAP_LOCK]
            lang.call("PyThread_acquire_lock_timed", i32, never_released, _NAP_MICROSECONDS, "i32 0")


def _summon(pool: Ptr, count: Val) -> None:
    """Rings the bell, and wakes sleepers until `count` workers are on their way."""
    (pool + Pool.BELL).atomic_add(1, "seq_cst")
    index, wanted = register(0), register(count)
    with lang.while_loop(lambda: (wanted.get() > 0) & (index.get() < _read(pool, Pool.WORKER_COUNT))):
        worker = pool + Pool.WORKERS + index.get() * LINE
        state = (worker + Worker.STATE).atomic_load("seq_cst")
        with when(state == State.ASLEEP):
            with when((worker + Worker.STATE).compare_exchange(State.ASLEEP, State.LOOKING) == State.ASLEEP):
                lang.call("PyThread_release_lock", None, worker[Worker.LOCK])
        wanted.set(wanted.get() - lang.cast(state != State.BUSY, i64))
        index.set(index.get() + 1)


def _serve(worker: Ptr) -> None:
    """Visits every bench each time the bell rings. Spins for a while after that, and then sleeps."""
    pool, state = _follow(worker, Worker.POOL), worker + Worker.STATE
    bell = pool + Pool.BELL
    with lang.float_mode(), lang.forever():
        heard, benches = bell.atomic_load(), _read(pool, Pool.BENCHES_USED)
        with loop(benches) as turn:
            _visit(worker, _bench(pool, lang.divide_index(worker[Worker.INDEX] + turn, benches)[1]))
        with when(~_spin_until(lambda: bell.atomic_load() != heard, pool)):
            state.atomic_store(State.ASLEEP, "seq_cst")
            # If it has rung after all, get up again, unless a caller is already releasing the lock.
            asleep = register(True)
            with when(bell.atomic_load("seq_cst") != heard):
                asleep.set(state.compare_exchange(State.ASLEEP, State.LOOKING) != State.ASLEEP)
            with when(asleep.get()):
                lang.call("PyThread_acquire_lock", i32, worker[Worker.LOCK], "i32 1")


def _visit(worker: Ptr, bench: Ptr) -> None:
    """Takes a free seat at the bench, the same one as last time if it can, and helps until the job ends."""
    opened, seats = _read(bench, Bench.OPENED), _read(bench, Bench.SEAT_COUNT)
    turn = register(0)
    with lang.while_loop(lambda: (opened != 0) & (turn.get() < seats - 1)):
        seat = 1 + lang.divide_index(worker[Worker.INDEX] + turn.get(), seats - 1)[1]
        with when((_seat(bench, seat) + Seat.OCCUPIED).compare_exchange(0, 1) == 0):
            _write(worker, Worker.STATE, State.BUSY)
            gave_up = _help(_follow(worker, Worker.POOL), bench, opened, seat, seats)
            _write(worker, Worker.STATE, State.LOOKING)
            _write(_seat(bench, seat), Seat.OCCUPIED, 0)
            with when(gave_up):
                (bench + Bench.VACANCIES).atomic_add(1)
            lang.break_if(True)
        turn.set(turn.get() + 1)


def _help(pool: Ptr, bench: Ptr, opened: Val, seat: Index, seats: Val) -> Val:
    """Follows the job step by step. Says whether it left early because a step was long in coming."""
    steps, done = _read(bench, Bench.STEPS), register(_read(bench, Bench.START))
    index, gave_up = register(0), register(False)
    with lang.while_loop(lambda: (index.get() < steps) & ~gave_up.get()):
        step, start = index.get(), done.get()
        tasks, grain = _read(bench, Bench.TASKS + step), _read(bench, Bench.GRAINS + step)
        lang.break_if(_read(bench, Bench.OPENED) != opened)  # else all that was read belongs to this job
        with when(tasks > grain):
            gave_up.set(~_spin_until(lambda: _read(bench, Bench.DONE) >= start, pool))
            with when(~gave_up.get()):
                lang.call("share", None, bench, seat, seats, *_Step(step, opened + step, start, tasks, grain))
        done.set(start + lang.where(tasks > grain, tasks, 1))
        index.set(step + 1)
    return gave_up.get()
