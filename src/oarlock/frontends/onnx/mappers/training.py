"""The steps of optimisers. The operands are a rate, a count of steps, and then a list for each role."""

from collections.abc import Callable, Sequence

from oarlock import ops
from oarlock.frontends.onnx.registry import choose, maps
from oarlock.ir import F64, Value, require


def _each_tensor(
    step: Callable[..., Sequence[Value]], operands: Sequence[Value], roles: int
) -> tuple[Value, ...]:
    """step(weight, gradient, *moments) -> (weight, *moments), with the results listed by role too."""
    count, rest = divmod(len(operands), roles)
    require(count and not rest, f"each weight comes with {roles - 1} more tensors")
    return sum(zip(*(step(*operands[i::count]) for i in range(count))), ())


@maps("ai.onnx.preview.training.Momentum")
def momentum(
    R: Value, T: Value, *operands: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Value, ...]:
    looks_ahead = choose("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Value, g: Value, v: Value) -> list[Value]:
        g = x * norm_coefficient + g
        v = v * alpha + ops.where(T > 0, g * beta, g)
        return [x - ops.cast(R, x.dtype) * (g + v * alpha if looks_ahead else v), v]

    return _each_tensor(step, operands, 3)


@maps("ai.onnx.preview.training.Adagrad")
def adagrad(
    R: Value,
    T: Value,
    *operands: Value,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> tuple[Value, ...]:
    rate = R / (ops.cast(T, R.dtype) * decay_factor + 1)

    def step(x: Value, g: Value, h: Value) -> list[Value]:
        g = x * norm_coefficient + g
        h = h + g * g
        return [x - ops.cast(rate, x.dtype) * g / (ops.sqrt(h) + epsilon), h]

    return _each_tensor(step, operands, 3)


@maps("ai.onnx.preview.training.Adam")
def adam(
    R: Value,
    T: Value,
    *operands: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> tuple[Value, ...]:
    t = ops.cast(T, F64)
    unbiasing = ops.sqrt(1 - ops.power(beta, t)) / (1 - ops.power(alpha, t))
    rate = R * ops.cast(ops.where(T > 0, unbiasing, 1), R.dtype)

    def step(x: Value, g: Value, v: Value, h: Value) -> list[Value]:
        g = x * norm_coefficient + g
        v, h = v * alpha + g * (1 - alpha), h * beta + g * g * (1 - beta)
        return [
            (x - ops.cast(rate, x.dtype) * v / (ops.sqrt(h) + epsilon)) * (1 - norm_coefficient_post),
            v,
            h,
        ]

    return _each_tensor(step, operands, 4)
