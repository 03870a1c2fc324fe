"""Chooses each convolution's and product's algorithm, from its shape, its weights and the instruction set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from oarlock import ops
from oarlock.backends.cpu.conv import rewrites
from oarlock.backends.cpu.conv.depthwise import DepthwiseConv
from oarlock.backends.cpu.conv.direct import DirectConv
from oarlock.backends.cpu.gemm.matmul import FilterGradient, PackedMatMul
from oarlock.backends.cpu.gemm.paired_tile import DEEPEST, PairedTile
from oarlock.backends.cpu.gemm.tile import BlockedTile, Tile
from oarlock.backends.cpu.gemm.weights import may_pair, may_round, precomputed
from oarlock.backends.cpu.isa import Isa
from oarlock.backends.cpu.winograd.convolution import WinogradConv
from oarlock.backends.cpu.winograd.evenness import channel_gains
from oarlock.backends.cpu.winograd.patches import Patches
from oarlock.backends.geometry import Geometry, without_dilated_strides
from oarlock.ir import BF16, F32, Constant, Graph, Node, Op, Size, TensorType, Value, compute_dtype, is_float
from oarlock.machine import costs
from oarlock.passes.rounding import CONTRACTIONS, Rounding, Tolerance, early_layers

_LEAST_BF16_DEPTH = 16  # with fewer terms, rounding the operand costs what the dot product saves
_LEAST_PART = 32  # input channels
_NARROW = 4  # channels too few to fill a vector
_MOST_SUMMED_TAPS = 49  # each is written out
_TRANSFORM_CYCLES = 4  # to take one vector at one point into or out of the Winograd domain
_TAP_CYCLES = 2  # to find what one tap of one pixel reads
_WINOGRAD_MARGIN = 1.1  # it must win clearly, since it rounds more and cannot join a strip


def choose_kernels(graph: Graph, isa: Isa, precision: str) -> Graph:
    """Replaces every contraction by the anchor op of a dense kernel."""
    rounded: dict[Value, Value] = {}
    rounding, early = Rounding(graph), early_layers(graph)
    regroupable = {node for node in graph.nodes if rounding.tolerance(node.outputs[0]) != Tolerance.EXACT}

    def visit(old: Node, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, CONTRACTIONS):
            return None
        dtype = node.output.dtype
        allows_bf16 = isa.has_bf16_dot and (dtype == BF16 or (dtype, precision) == (F32, "bf16"))
        is_early = old in early and not allows_bf16
        chooser = _Chooser(isa, allows_bf16, old in regroupable and not is_early, is_early, rounded)
        operands = (ops.cast(x, compute_dtype(dtype)) for x in node.inputs)
        return [ops.cast(chooser.choose(node.op, *operands), dtype)]

    # The transform of a filter that arrives at run time is another contraction.
    while any(isinstance(node.op, CONTRACTIONS) for node in graph.nodes):
        graph = graph.rebuild(visit)
    return graph


def _parts(tile: Tile) -> int:
    return -(-tile.depth // DEEPEST) if isinstance(tile, PairedTile) else 1


@dataclass(frozen=True)
class _Candidate:
    """Winograd's algorithm with `patches`, and direct convolution without."""

    geometry: Geometry
    tile: Tile
    patches: Patches | None = None

    def cycles(self, isa: Isa, is_packed: bool) -> float:
        """For one branch. Filters that arrive at run time must be packed on every run."""
        g, tile = self.geometry, self.tile
        known = self.patches.count if self.patches else g.pixels
        # A guess cannot say how full the last tile is.
        rows, counted = (known, known) if isinstance(known, int) else (self._guessed_rows(), tile.rows)
        if self.patches:
            terms: float = math.prod(self.patches.points)
            vectors = -(-g.depth // tile.lanes) + -(-g.columns // tile.lanes) + 2
            per_point = tile.cycles(isa, counted, g.depth, g.columns) / counted + vectors * _TRANSFORM_CYCLES
            per_row = terms * per_point * _WINOGRAD_MARGIN
        else:
            terms = math.prod(axis.kernel / axis.phases for axis in g.axes)
            depth = round(terms * g.depth)
            per_row = tile.cycles(isa, counted, depth, g.columns) / counted + terms * _TAP_CYCLES
        arithmetic = rows * per_row
        memory = costs.memory_traffic(isa, round(terms * g.depth * g.columns * tile.operand.itemsize))
        return max(arithmetic, memory) + min(arithmetic, memory) / 4 if is_packed else arithmetic + 2 * memory

    def _guessed_rows(self) -> float:
        """The last patch on each axis is partly empty.

        Sides tend to be multiples of powers of two, so patches of such sizes waste less.
        """
        outputs = self.patches.outputs if self.patches else [1]
        side: float = costs.guess_pixels(self.geometry.depth, self.geometry.columns) ** (1 / len(outputs))
        return math.prod((side + (m - 1) / (4 if m.bit_count() == 1 else 1)) / m for m in outputs)


@dataclass(frozen=True)
class _Chooser:
    isa: Isa
    allows_bf16: bool
    may_regroup: bool  # as Winograd's algorithm and pairs do
    sums_in_blocks: bool
    rounded: dict[Value, Value]  # the bf16 copies made so far

    def choose(self, op: Op, *given: Value) -> Value:
        operands = [precomputed(x) for x in given]
        result = op(*operands).type
        if result.count == 0:
            return ops.full(result.shape, 0, result.dtype)
        if isinstance(op, ops.Convolution):
            return self._convolution(op, result, *operands)
        a, b = operands
        if isinstance(op, ops.ConvFilterGradient):
            if (
                op.groups > 1
                and result.shape[-2:] == (1, op.groups)
                and math.prod(op.kernel) <= _MOST_SUMMED_TAPS
            ):
                return rewrites.depthwise_filter_gradient(op, a, b)
            return FilterGradient.apply(self.isa, op, result, a, b)
        is_used_once = (
            a.shape[-2] == 1 and b.shape[:-2] == result.shape[:-2] and not isinstance(b.op, Constant)
        )
        if not is_float(result.dtype) or b.shape[-2] == 0 or is_used_once:  # then packing b would not pay
            return rewrites.product_as_sum(a, b)
        x, w = self._factors(b.shape[-2], a, b)
        tile = PackedMatMul.tile_for(self.isa, result, w, self._may_pair(w))
        if (parts := _parts(tile)) > 1:
            return rewrites.in_parts(self.choose, op, parts, a, b)
        return PackedMatMul.apply(self._plain(tile), result, x, w)

    def _convolution(self, op: ops.Convolution, result: TensorType, x: Value, w: Value, bias: Value) -> Value:
        if isinstance(op, ops.ConvTranspose):
            op, x = without_dilated_strides(op, x, w)
        isa, g = self.isa, Geometry.of(op, x.shape, w.shape, result.shape)
        if isinstance(op, ops.ConvTranspose) and math.prod(g.phases) == 1:
            return rewrites.as_plain(self.choose, g, x, w, bias)
        if rewritten := self._with_few_channels(op, g, result, x, w, bias):
            return rewritten
        if g.depth == 1 and g.groups > 1:  # a channel with several outputs counts as several channels
            x = ops.repeat(x, [*[1] * (x.rank - 1), g.columns])
            g = replace(g, groups=g.groups * g.columns, columns=1)
        if DepthwiseConv.suits(isa, x.dtype, g):
            return DepthwiseConv.apply(g, result, x, w, bias)
        a, b = self._factors(g.depth, x, w)
        direct = _Candidate(g, DirectConv.tile_for(isa, a.dtype, g, self._may_pair(b)))
        options = [direct]
        if self.may_regroup and g.depth >= isa.lanes(F32) and may_round(w):
            options += [_Candidate(g, WinogradConv.tile_for(isa, p), p) for p in Patches.accurate(g)]
        best = min(options, key=lambda option: option.cycles(isa, is_packed=isinstance(w.op, Constant)))
        if best.patches:
            filters = precomputed(g.filters(w))
            if gains := channel_gains(filters):
                return WinogradConv.apply(best.patches, best.tile, result, x, filters, bias, gains)
        parts = min(_parts(direct.tile), g.depth // _LEAST_PART)
        if parts > 1 and g.groups == 1 and isinstance(op, ops.Conv):
            return rewrites.in_parts(self.choose, op, parts, x, w, bias)
        return DirectConv.apply(g, self._plain(direct.tile), result, a, b, bias)

    def _with_few_channels(
        self, op: ops.Convolution, g: Geometry, y: TensorType, x: Value, w: Value, bias: Value
    ) -> Value | None:
        """Vectors run along channels, so a layer with hardly any is better off in another form."""
        is_narrow = g.groups * g.columns <= _NARROW
        if not isinstance(op, ops.Conv):
            suits = is_narrow and g.groups == 1 and g.has_even_phases
            return rewrites.phases_as_channels(self.choose, g, x, w, bias) if suits else None
        is_planar = g.groups == 1 or isinstance(x.op, ops.Transpose)
        if is_narrow and is_planar and g.depth == g.columns == 1 and math.prod(g.taps) <= _MOST_SUMMED_TAPS:
            return rewrites.as_stencil(op, y.shape, x, w, bias)
        if g.groups == 1 and g.depth <= _NARROW and all(axis.is_tiled for axis in g.axes):
            return rewrites.as_patches(self.choose, op, y.shape, x, w, bias)
        return None

    def _may_pair(self, weights: Value) -> bool:
        return self.may_regroup and may_pair(self.isa, weights)

    def _plain(self, tile: Tile) -> Tile:
        return BlockedTile(*astuple(tile)) if self.sums_in_blocks else tile

    def _factors(self, depth: Size, x: Value, w: Value) -> tuple[Value, Value]:
        """In bf16, if that is allowed and the terms come in pairs."""
        if self.allows_bf16 and isinstance(depth, int) and depth % 2 == 0 and depth >= _LEAST_BF16_DEPTH:
            return self._rounded(x), precomputed(ops.cast(w, BF16))
        return x, w

    def _rounded(self, x: Value) -> Value:
        """Once for all its users, and before it is moved about, so that its own kernel can round it."""
        if x not in self.rounded:
            if isinstance(x.op, ops.Reshape | ops.Transpose | ops.Concat):
                self.rounded[x] = x.op(*map(self._rounded, x.node.inputs))
            elif isinstance(x.op, ops.Cast) and x.node.inputs[0].dtype == BF16:
                self.rounded[x] = x.node.inputs[0]
            else:
                self.rounded[x] = ops.cast(x, BF16)
        return self.rounded[x]
