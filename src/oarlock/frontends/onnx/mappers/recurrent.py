"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from oarlock import ops
from oarlock.frontends.onnx.mappers.microsoft_quantized import dynamic_quantize_matmul
from oarlock.frontends.onnx.registry import choose, maps
from oarlock.ir import Value, compute_dtype, require

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

#: Each activation, with the defaults of its alpha and beta if it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (ops.softsign, ()),
    "softplus": (ops.softplus, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (ops.thresholded_relu, (1,)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1, 1)),
    "hardsigmoid": (ops.hard_sigmoid, (0.2, 0.5)),
    "elu": (ops.elu, (1,)),
}


def _activation(name: str, parameters: Sequence[Iterator[float]], clip: float | None) -> ops.Activation:
    """Takes its alpha and beta from `parameters`."""
    function, defaults = choose("activations", name.lower(), _ACTIVATIONS)
    chosen = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    return lambda x: function(x if clip is None else ops.clip(x, -clip, clip), *chosen)


def _recur(
    layer: Callable[..., list[Value]],
    defaults: list[str],
    X: Value,
    W: Value,
    R: Value,
    B: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *other_states: Value | None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Value, ...]:
    """Runs layer(direction's number, activations, x, weights, *states) -> [y, *states] in each direction."""
    directions, wide = choose("direction", direction, _REVERSED), compute_dtype(X.dtype)
    require(hidden_size in (None, R.shape[2]), f"hidden_size={hidden_size} does not fit the weights {R.type}")
    x = ops.cast(ops.swap_axes(X, 0, 1) if layout else X, wide)
    B = B or ops.full([len(directions), 2 * R.shape[1]], 0, wide)
    zeros = ops.full([len(directions), x.shape[1], R.shape[2]], 0, wide)
    states = [zeros if not s else ops.swap_axes(s, 0, 1) if layout else s for s in (initial_h, *other_states)]
    states = [ops.broadcast_to(s, zeros.shape) for s in states]  # their batch must be the input's
    names, parameters = iter(activations or defaults * 2), [iter(activation_alpha), iter(activation_beta)]
    runs = []
    for d, reverse in enumerate(directions):
        w, r, b, *state = (ops.cast(ops.squeeze(ops.narrow(v, 0, d, 1), 0), wide) for v in (W, R, B, *states))
        input_bias, hidden_bias = ops.split(b, 0, [r.shape[0]] * 2)
        weights = ops.Recurrence(w, r, input_bias, hidden_bias, reverse, sequence_lens)
        clips = [clip, clip, None][: len(defaults)]  # an LSTM's third is of its cell, which is not clipped
        functions = [_activation(next(names, ""), parameters, limit) for limit in clips]
        runs.append(layer(d, functions, x, weights, *state))
    ys, *last = zip(*runs, strict=True)
    if sequence_lens:  # an empty sequence ends in zeros, as in ONNX Runtime
        is_empty = ops.expand_dims(ops.equal(sequence_lens, 0), 1)
        last = [tuple(ops.where(is_empty, 0, state) for state in both) for both in last]
    y = ops.stack(ys, 1)
    results = [ops.move_axis(y, 2, 0) if layout else y, *(ops.stack(state, int(layout)) for state in last)]
    return tuple(ops.cast(result, X.dtype) for result in results)


@maps("RNN", since=7)
def rnn(*operands: Value, **attributes: Any) -> tuple[Value, ...]:
    def layer(
        _: int, activations: list[ops.Activation], x: Value, weights: ops.Recurrence, h: Value
    ) -> list[Value]:
        return ops.rnn(x, weights, h, *activations)

    return _recur(layer, ["Tanh"], *operands, **attributes)


@maps("GRU", since=7)
def gru(*operands: Value, linear_before_reset: bool = False, **attributes: Any) -> tuple[Value, ...]:
    def layer(
        _: int, activations: list[ops.Activation], x: Value, weights: ops.Recurrence, h: Value
    ) -> list[Value]:
        return ops.gru(x, weights, h, "zrn", activations=activations, linear_before_reset=linear_before_reset)

    return _recur(layer, ["Sigmoid", "Tanh"], *operands, **attributes)


def _lstm(
    adapted: Callable[[int, ops.Recurrence], ops.Recurrence],
    *operands: Any,
    input_forget: bool = False,
    **attributes: Any,
) -> tuple[Value, ...]:
    """After the operands of the other layers come the initial cell state and the peepholes."""
    *shared, initial_c, P = operands + (None,) * (8 - len(operands))

    def layer(
        d: int, activations: list[ops.Activation], x: Value, weights: ops.Recurrence, h: Value, c: Value
    ) -> list[Value]:
        peepholes = P and ops.cast(ops.narrow(P, 0, d, 1), x.dtype)
        return ops.lstm(
            x,
            adapted(d, weights),
            h,
            c,
            "iofg",
            activations=activations,
            peepholes=peepholes,
            coupled=input_forget,
        )

    return _recur(layer, ["Sigmoid", "Tanh", "Tanh"], *shared, initial_c, **attributes)


@maps("LSTM", since=7)
def lstm(*operands: Any, **attributes: Any) -> tuple[Value, ...]:
    return _lstm(lambda _, weights: weights, *operands, **attributes)


@maps("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    X: Value, W: Value, R: Value, *operands: Any, **attributes: Any
) -> tuple[Value, ...]:
    """The whole input is quantised at once, and the state in each step. The weights' axes are swapped."""
    *others, W_scale, W_zero_point, R_scale, R_zero_point = operands

    def product(d: int, *weights: Value) -> Callable[[Value], Value]:
        codes, scale, zero_point = (ops.squeeze(ops.narrow(w, 0, d, 1), 0) for w in weights)
        return lambda x: dynamic_quantize_matmul(x, codes, scale, zero_point)

    def adapted(d: int, weights: ops.Recurrence) -> ops.Recurrence:
        products = product(d, W, W_scale, W_zero_point), product(d, R, R_scale, R_zero_point)
        return replace(weights, products=products)

    return _lstm(adapted, X, ops.swap_axes(W, 1, 2), ops.swap_axes(R, 1, 2), *others, **attributes)
