"""The evaluator as Python calls it, through CPython's stable C interface."""

from __future__ import annotations

from oarlock import lang
from oarlock.backends.cpu.evaluator import inputs
from oarlock.backends.cpu.evaluator.system import system
from oarlock.backends.cpu.evaluator.words import WORDS, follow, listed
from oarlock.lang import Ptr, Val, i32, i64, loop, when
from oarlock.program.records import Frame, Pool, Status

# A Py_buffer: the words of its address and shape, and the int32 of its rank.
_BUF, _SHAPE, _BUFFER_WORDS, _NDIM = 0, 6, 10, 9
_PYBUF_ND = 8  # row-major, or nothing


def define(module: lang.Module) -> None:
    with module.function("call", [WORDS, i64], i64) as (frame, arrays):
        _take_inputs(frame, arrays)
        frame[Frame.CALLER] = lang.call("PyEval_SaveThread", i64)
        status = lang.call("evaluate", i64, frame)
        lang.call("PyEval_RestoreThread", None, frame[Frame.CALLER])
        lang.ret(status)
    with module.function("poll", [WORDS], i64) as (frame,):
        lang.ret(_run_signal_handlers(frame))
    with module.function("ticks", [], i64):
        lang.ret(lang.cycle_counter())
    with module.function("nanoseconds", [], i64):
        lang.ret(system().nanoseconds())


def _take_inputs(frame: Ptr, arrays: Val) -> None:
    """The address and shape of each array in a list, which keeps them alive."""
    count, _ = listed(frame, Frame.INPUTS)
    view = lang.stack_array(i64, _BUFFER_WORDS)
    with loop(count) as i:
        array = lang.call("PyList_GetItem", i64, arrays, i)
        with when(lang.call("PyObject_GetBuffer", i32, array, view, lang.const(_PYBUF_ND, i32)) != 0):
            lang.call("PyErr_Clear", None)
            lang.ret(lang.const(Status.NOT_IN_PLACE, i64))
        rank = lang.cast(view.view(i32)[_NDIM], i64)
        status = inputs.bind(frame, inputs.entry(frame, i), view[_BUF], rank, follow(view, _SHAPE))
        lang.call("PyBuffer_Release", None, view)
        with when(status != Status.OK):
            lang.ret(status)


def _run_signal_handlers(frame: Ptr) -> Val:
    """Not 0 if one has raised, as Ctrl-C's does. The exception is then pending when `call` returns."""
    main_thread = lang.cast(follow(frame, Frame.POOL)[Pool.MAIN_THREAD], i32)  # Windows' has no more bits
    with when(lang.call("PyThread_get_thread_ident", i32) != main_thread):
        lang.ret(lang.const(0, i64))
    lang.call("PyEval_RestoreThread", None, frame[Frame.CALLER])
    raised = lang.call("PyErr_CheckSignals", i32)
    lang.call("PyEval_SaveThread", i64)
    return lang.cast(raised, i64)
