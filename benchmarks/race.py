"""A fair race on one row: the engines take turns, and their outputs are checked."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import oarlock
from benchmarks import zoo
from benchmarks.contestant import Contestant, Failure
from benchmarks.engines import Settings
from benchmarks.floor import least_gflop
from benchmarks.results import FP32_LIMIT, QUANTIZED_MARGIN, Entry, Row
from benchmarks.rows import ROWS
from oarlock.ir.distances import worst_error

JUDGES = ("onnxruntime", "torch", "paddle")  # the first that can run a row says what its outputs are
TURN_SECONDS = 0.15
STREAM_CALLS_A_TURN = 8


class Field:
    """The engines that are still in the race. One that fails drops out, and its entry says why."""

    def __init__(self, contestants: dict[str, Contestant]) -> None:
        self.contestants = contestants
        self.entries = {engine: Entry() for engine in contestants}

    def each(self, ask) -> dict:
        answers = {}
        for engine, contestant in self.contestants.items():
            if not self.entries[engine].failure:
                try:
                    answers[engine] = ask(contestant)
                except Failure as failure:
                    self.entries[engine].failure = str(failure)
        return answers

    def call(self, method: str, *parameters) -> dict:
        return self.each(lambda contestant: contestant.call(method, *parameters))


def _take_turns(field: Field, workload, turns: int) -> None:
    # A stream's turn is a fixed number of calls, so that every engine sees the same sizes.
    turn = (STREAM_CALLS_A_TURN, 0) if workload.stream else (1, TURN_SECONDS)
    with ExitStack() as stack:
        for _ in range(workload.busy):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        rounds = [field.call("turn", *turn) for _ in range(turns)]
    # Beside busy processes a few long stalls are the whole story, and a median would hide them.
    average = statistics.mean if workload.busy else statistics.median
    for engine in rounds[-1]:
        field.entries[engine].ms = 1e3 * average(seconds for times in rounds for seconds in times[engine])


def race(
    name: str, engines: Collection[str], settings: Settings, turns: int, peak_gflops: float | None
) -> Row:
    workload = ROWS[name]
    settings = replace(settings, threads=workload.threads or settings.threads)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = workload.files(settings, scratch)
        judge = next(engine for engine in JUDGES if engine in files)
        if settings.exported and files["oarlock"]:
            oarlock.export(files["oarlock"], scratch / "exported", settings.precision)
            files["oarlock"] = scratch / "exported"

        def enter(engine: str, path: Path | None = None) -> Contestant:
            return stack.enter_context(closing(Contestant(name, engine, path or files[engine], settings)))

        if workload.solo:
            engines = {"oarlock"}
        if settings.cold:
            stack.enter_context(patch.dict(os.environ, OARLOCK_CACHE_DIR=str(scratch / "cache")))
        elif "oarlock" in engines:
            with closing(enter("oarlock")) as warming, suppress(Failure):  # a failure shows again in the race
                warming.answer()
        field = Field({engine: enter(engine) for engine in files if engine in engines})
        referee = field.contestants.get(judge) or enter(judge)
        field.each(Contestant.answer)
        if judge not in engines:
            referee.answer()
        _take_turns(field, workload, turns)
        for engine, peak_mb in field.call("peak_mb").items():
            field.entries[engine].peak_mb = peak_mb

        outputs = field.call("outputs")
        reference = outputs.get(judge) or referee.call("outputs")
        limit, truth = FP32_LIMIT, f"{judge}'s"
        if workload.original:  # one flipped rounding grows, so engines cannot be held to each other
            (unrounded := enter(judge, zoo.path(workload.original, "onnx"))).answer()
            quantized, reference = reference, unrounded.call("outputs")
            limit, truth = QUANTIZED_MARGIN * worst_error(quantized, reference), "the float model's"
        for engine in outputs:
            entry = field.entries[engine]
            entry.error = worst_error(outputs[engine], reference)
            if settings.precision == "fp32" and entry.error > limit:
                entry.failure = f"its outputs are {entry.error:.1e} away from {truth}"

        row = Row(name, workload.title, workload.size, workload.goal, field.entries)
        if peak_gflops and workload.has_floor:
            row.floor_ms = 1e3 * least_gflop(files["onnxruntime"], workload.feeds(0)) / peak_gflops or None
    return row
