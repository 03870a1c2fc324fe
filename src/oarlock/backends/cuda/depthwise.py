"""Convolutions in which each channel has its own filter: a thread slides along a few neighbouring outputs."""

from __future__ import annotations

import itertools
import math
from functools import cache

from oarlock import lang, ops
from oarlock.backends.cuda.contraction import Factor, finish
from oarlock.backends.cuda.facts import Facts
from oarlock.backends.cuda.gpu import Gpu
from oarlock.backends.cuda.kernel import (
    GridKernel,
    GridLaunch,
    ThreadScope,
    aligned_lanes,
    store_together,
    vector_lanes,
)
from oarlock.backends.fusion.accesses import loop_index, loops_of
from oarlock.backends.fusion.sites import Site
from oarlock.backends.loopnest.formulas import Given
from oarlock.backends.loopnest.nests import volume
from oarlock.ir import Node, Symbol, compute_dtype, sizes

_THREADS = 128
_UNROLLED_READS = 30  # more would not fit in registers; the outer taps then get a loop
_BUSY_THREADS = 512  # for each processor


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and node.inputs[1].shape[-2:] == (1, node.op.groups)


def _run(vectors: int, gpu: Gpu) -> int:
    """How many outputs a thread makes."""
    return next((n for n in (4, 2) if vectors >= n * _BUSY_THREADS * gpu.processors), 1)


def depthwise(site: Site, gpu: Gpu, facts: Facts) -> GridLaunch:
    assert site.anchor is not None and isinstance(site.anchor.op, ops.Conv)
    op, result, (x, w, _) = site.anchor.op, site.anchor.output, site.operands
    *outer, width, channels = result.shape
    lines, c, kernel = loop_index(tuple(outer)), Symbol("c", limit=channels), ops.numbers(w.shape[:-2])
    anywhere = [Symbol("i") for _ in x.shape[1:]]
    addresses = x.address((*anywhere, c)), w.address((*anywhere[1:], 0, c))
    lanes = min(vector_lanes(facts, c, [x.dtype]), 4, *(aligned_lanes(facts, at, c) for at in addresses))
    run = _run(facts.about(result.type.count) // lanes, gpu)
    group, o = Symbol("group", limit=sizes.ceil_div(width, run)), Symbol("o", limit=width)
    loops = [*loops_of(lines), group, c]
    most = _UNROLLED_READS * 4 // max(x.dtype.itemsize, 4) // (run + 1)
    looped = loop_index(kernel[: next(n for n in itertools.count() if math.prod(kernel[n:]) <= most)])
    total = Given(compute_dtype(result.dtype))

    with GridKernel(gpu, facts, _THREADS) as k:
        position = (k.block * _THREADS + k.thread) * lanes
        with lang.when(position < k.size(volume(loops))):
            at, sums = k.digits(position, loops), [lang.register(0, total.dtype, lanes) for _ in range(run)]
            with lang.loop(lang.as_val(k.size(volume(loops_of(looped))), lang.i32)) as trip:
                here = k.digits(trip, loops_of(looped), at)

                @cache  # neighbouring outputs share most of their inputs
                def read(factor: Factor) -> lang.Val:
                    valid, offset = k.inside(factor.margins, here), k.index(factor.address, here)
                    return lang.widened(k.load_if(valid, factor.buffer, offset, lanes))

                for *inner, step in itertools.product(*map(range, kernel[len(looped) :]), range(run)):
                    seen = op.seen_by((*lines[1:], group * run + step), (*looped, *inner))
                    pixel, weight = Factor.of(x, (lines[0], *seen, c)), Factor.of(w, (*looped, *inner, 0, c))
                    sums[step].set(lang.fma(read(pixel), read(weight), sums[step].get()))

            places = []
            for step in range(run):
                column = at[group] * run + step
                scope = ThreadScope(k, at | {o: lang.minimum(column, k.size(width - 1))}).along(
                    c, at[c], lanes
                )
                scope.values[total] = sums[step].get()
                places.append((scope, column < k.size(width)))
            store_together(finish(site, (*lines, o, c), total), places)
    flops = 2 * result.type.count * sizes.product(kernel)
    return k.launch(
        sizes.ceil_div(volume(loops), _THREADS * lanes), site.work(f"depthwise, runs of {run}", flops)
    )
