"""The `rnn` op: stacks of LSTM, GRU or plain recurrent layers."""

from collections.abc import Callable
from functools import partial

from oarlock import ops
from oarlock.frontends.paddle.arguments import Tensors
from oarlock.frontends.paddle.registry import maps
from oarlock.ir import Value, require

_CELLS: dict[str, Callable[..., list[Value]]] = {
    "LSTM": ops.lstm,
    "GRU": ops.gru,
    "RNN_TANH": partial(ops.rnn, activation=ops.tanh),
    "RNN_RELU": partial(ops.rnn, activation=ops.relu),
}


@maps(
    "rnn",
    "rnn(Input, PreState, WeightList, SequenceLength, DropoutState)",
    out="Out DropoutState State",
    ignores="DropoutState",
)
def rnn(
    Input: Value,
    PreState: Tensors,
    WeightList: Tensors,
    SequenceLength: Value | None = None,
    *,
    mode: str = "RNN_TANH",
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0,
    is_test: bool = False,
) -> tuple[Value, None, Tensors]:
    """Time is the first axis. The list holds each cell's two matrices, and after all of those, the biases."""
    directions = 2 if is_bidirec else 1
    cells = num_layers * directions
    require(mode in _CELLS, f"mode={mode!r} is not one of {', '.join(_CELLS)}")
    require(len(WeightList) == 4 * cells, f"{cells} cells need {4 * cells} weights, not {len(WeightList)}")
    require(is_test or not dropout_prob or num_layers == 1, "is_test=False asks for random dropout")
    x, finals = Input, []
    states = [ops.broadcast_to(s, ops.replaced(s.shape, 1, x.shape[1])) for s in PreState]  # of one batch
    for first in range(0, cells, directions):
        outputs = []
        for cell in range(first, first + directions):
            w_ih, w_hh, b_ih, b_hh = (
                WeightList[2 * group + i] for group in (cell, cells + cell) for i in (0, 1)
            )
            layer = ops.Recurrence(w_ih, w_hh, b_ih, b_hh, reverse=cell > first, lengths=SequenceLength)
            y, *final = _CELLS[mode](x, layer, *(ops.squeeze(ops.narrow(s, 0, cell, 1), 0) for s in states))
            outputs.append(y)
            finals.append(final)
        x = ops.concat(outputs, -1)
    return x, None, [ops.stack(states) for states in zip(*finals)]
