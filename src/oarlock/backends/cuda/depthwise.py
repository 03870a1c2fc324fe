"""Convolutions in which each channel has its own filter: a thread slides along a few neighbouring outputs."""

from __future__ import annotations

import itertools
from functools import cache

from oarlock import lang, ops
from oarlock.backends.accesses import loop_index
from oarlock.backends.cuda.contractions import Factor, finish, seen_by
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
from oarlock.backends.formulas import Given
from oarlock.backends.nests import volume
from oarlock.backends.sites import Site
from oarlock.ir import Node, Symbol, compute_dtype, sizes

_THREADS = 128
_MOST_TAPS = 64  # they are unrolled
_BUSY_THREADS = 512  # for each processor


def is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv):
        return False
    *kernel, inputs, outputs = node.inputs[1].shape
    return inputs == 1 and outputs == node.op.groups and ops.numbers([sizes.product(kernel)])[0] <= _MOST_TAPS


def depthwise(site: Site, gpu: Gpu, facts: Facts) -> GridLaunch:
    assert site.anchor is not None and isinstance(site.anchor.op, ops.Conv)
    op, result, (x, w, _) = site.anchor.op, site.anchor.output, site.operands
    *outer, width, channels = result.shape
    lines, c, kernel = loop_index(tuple(outer)), Symbol("c", limit=channels), ops.numbers(w.shape[:-2])
    anywhere = [Symbol("i") for _ in x.shape[1:]]
    addresses = x.address((*anywhere, c)), w.address((*anywhere[1:], 0, c))
    lanes = min(vector_lanes(facts, c, [x.dtype]), 4, *(aligned_lanes(facts, at, c) for at in addresses))
    vectors = facts.about(result.type.count) // lanes
    run = next((n for n in (4, 2) if vectors >= n * _BUSY_THREADS * gpu.processors), 1)
    group, o = Symbol("group", limit=sizes.ceil_div(width, run)), Symbol("o", limit=width)
    loops = [*(i for i in lines if isinstance(i, Symbol)), group, c]
    total = Given(compute_dtype(result.dtype))

    with GridKernel(gpu, facts, _THREADS) as k:
        position = (k.block * _THREADS + k.thread) * lanes
        with lang.when(position < k.size(volume(loops))):
            at = k.digits(position, loops)

            @cache  # neighbouring outputs share most of their inputs
            def read(factor: Factor) -> lang.Val:
                valid, offset = k.inside(factor.margins, at), k.index(factor.address, at)
                return lang.widened(k.load_if(valid, factor.buffer, offset, lanes))

            sums = [lang.const(0, total.dtype, lanes)] * run
            for taps, step in itertools.product(itertools.product(*map(range, kernel)), range(run)):
                seen = seen_by(op, (*lines[1:], group * run + step), taps)
                pixel, weight = Factor.of(x, (lines[0], *seen, c)), Factor.of(w, (*taps, 0, c))
                sums[step] = lang.fma(read(pixel), read(weight), sums[step])

            places = []
            for step in range(run):
                column = at[group] * run + step
                scope = ThreadScope(k, at | {o: lang.minimum(column, k.size(width - 1))}).along(
                    c, at[c], lanes
                )
                scope.values[total] = sums[step]
                places.append((scope, column < k.size(width)))
            store_together(finish(site, (*lines, o, c), total), places)
    flops = 2 * result.type.count * sizes.product(kernel)
    return k.launch(
        sizes.ceil_div(volume(loops), _THREADS * lanes), site.work(f"depthwise, runs of {run}", flops)
    )
