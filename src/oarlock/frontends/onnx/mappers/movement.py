"""Ops that rearrange a tensor."""

from typing import Any

from oarlock import ops
from oarlock.frontends import ranks
from oarlock.frontends.mapping import MOST_PARTS
from oarlock.frontends.onnx.registry import Ints, choose, maps, pairs
from oarlock.ir import Shape, Size, Symbol, Value, require, sizes


@maps("Identity")
def identity(input: Any = None) -> Any:
    return input


@maps("Reshape")
def reshape(data: Value, shape: Shape, *, allowzero: bool = False) -> Value:
    """0 copies the input's size and -1 is inferred. A size worked out from other sizes is what it is."""
    target = list(shape)
    is_read = [isinstance(size, Symbol) and size.interval[0] < 0 and size not in data.shape for size in shape]
    for axis, size in enumerate(shape):
        if (size == 0 or (is_read[axis] and axis < data.rank)) and not allowzero:
            is_zero = 1 - sizes.one_if_positive(size) - sizes.one_if_positive(-size)
            target[axis] = size + is_zero * data.shape[axis]
    if any(is_read) and -1 not in shape:
        inferred = sizes.floor_div(data.type.count, sizes.product(sizes.maximum(n, -n) for n in target))
        target = [n + read * sizes.one_if_positive(-n) * (inferred + 1) for n, read in zip(target, is_read)]
    return ops.reshape(data, target)


@maps("Flatten")
def flatten(input: Value, *, axis: int = 1) -> Value:
    require(-input.rank <= axis <= input.rank, f"axis {axis} is out of range for {input.type}")
    return ops.reshape(input, [sizes.product(input.shape[:axis]), sizes.product(input.shape[axis:])])


@maps("Squeeze")
def squeeze(data: Value, axes: Ints = ()) -> Value | ranks.Cases:
    return ops.squeeze(data, axes) if axes else ranks.squeeze(data, ())


@maps("Unsqueeze", "com.microsoft.ExpandDims")
def unsqueeze(data: Value, axes: Ints) -> Value:
    return ops.expand_dims(data, axes)


@maps("Transpose")
def transpose(data: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(data, reversed(range(data.rank)) if perm is None else perm)


@maps("Concat", since=4)
def concat(*inputs: Value, axis: int) -> Value:
    return ops.concat(inputs, axis)


@maps("Expand")
def expand(input: Value, shape: Shape) -> Value:
    """The input and the shape broadcast against each other."""
    input, _ = ops.broadcastable(input, ops.full(shape, 0, input.dtype))
    rank = max(input.rank, len(shape))
    have, want = ((1,) * (rank - len(listed)) + listed for listed in (input.shape, shape))
    target = [b if a == 1 or (isinstance(b, int) and b != 1) else a for a, b in zip(have, want)]
    for size, wanted in zip(target, want):
        input = ops.expect_equal(input, (wanted - 1) * (wanted - size), 0, "the shapes do not broadcast")
    return ops.broadcast_to(input, target)


@maps("Tile", since=6)
def tile(input: Value, repeats: Shape) -> Value:
    return ops.tile(input, repeats)


@maps("Slice")
def slice_(
    data: Value, starts: Shape, ends: Shape, axes: Ints | None = None, steps: Shape | None = None
) -> Value:
    """Python's rules, but for two things when it goes backwards.

    A start before the first element is the first element. And as in ONNX Runtime, INT_MAX is the far end.
    """
    listed = ops.normalize_axes(range(len(starts)) if axes is None else axes, data.rank)
    firsts, stops = list(starts), list[Size | None](ends)
    for i, (axis, step) in enumerate(zip(listed, steps or (), strict=False)):
        if not sizes.is_nonnegative(step):
            firsts[i] = -1 if starts[i] == -1 else sizes.maximum(starts[i], -data.shape[axis])
            stops[i] = None if ends[i] in (2**31 - 1, 2**63 - 1) else ends[i]
    if not sizes.symbols_of(steps or ()):
        return ops.slice_axes(data, listed, firsts, stops, ops.numbers(steps or ()))
    for axis, first, stop, step in zip(listed, firsts, stops, steps or (), strict=True):
        data = ops.expect_equal(data, sizes.one_if_equal(step, 0), 0, "a slice's step cannot be 0")
        data = ops.strided_slice(data, axis, first, stop, step)
    return data


def chunks(n: Size, length: Size, count: int) -> list[Size]:
    require(0 < count <= MOST_PARTS, f"a tensor cannot be split into {count} parts")
    return [*[length] * (count - 1), n - length * (count - 1)]


@maps("Split", since=2, ignores={"num_outputs"})
def split(input: Value, split: Shape = (), *, axis: int = 0, outputs: int) -> tuple[Value, ...]:
    n = input.shape[ops.normalize_axis(axis, input.rank)]
    lengths = split or chunks(n, sizes.ceil_div(n, outputs), outputs)
    input = ops.expect_equal(input, sizes.total(lengths), n, "the parts must add up to the whole")
    return tuple(ops.split(input, axis, lengths))


@maps("Pad", since=2)
def pad(
    data: Value, pads: Shape, value: Value | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Value:
    listed = ops.normalize_axes(range(data.rank) if axes is None else axes, data.rank)
    by_axis = dict(zip(listed, pairs(pads), strict=True))
    amounts = [by_axis.get(axis, (0, 0)) for axis in range(data.rank)]
    added, cropped = ([(end(a, 0), end(b, 0)) for a, b in amounts] for end in (sizes.maximum, sizes.minimum))
    if mode == "constant":  # a crop may reach into what the other end adds
        fill = ops.cast(value, data.dtype) if value is not None and value.type.count else 0
        y = ops.pad(data, added, fill)
        for axis, (before, after) in by_axis.items():
            y = ops.narrow(y, axis, sizes.maximum(-before, 0), data.shape[axis] + before + after)
        return y
    border: Any = choose("mode", mode, {name: name for name in ("reflect", "edge", "wrap")})
    return ops.extend(ops.pad(data, cropped), added, border)


_BLOCKS_FIRST = {"DCR": True, "CRD": False}


@maps("DepthToSpace")
def depth_to_space(input: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.depth_to_space(input, blocksize, blocks_first=choose("mode", mode, _BLOCKS_FIRST))


@maps("SpaceToDepth")
def space_to_depth(input: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.space_to_depth(input, blocksize, blocks_first=choose("mode", mode, _BLOCKS_FIRST))
