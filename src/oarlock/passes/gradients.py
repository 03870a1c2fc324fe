"""Reverse-mode differentiation as a transformation of graphs."""

from collections.abc import Sequence

from oarlock import ops
from oarlock.ir import Graph, Symbol, Value, is_float, located, require


def vjp(graph: Graph, wrt: str | Sequence[str]) -> Graph:
    """The graph (inputs..., a cotangent per output) -> (outputs..., a gradient per name in `wrt`).

    The cotangent of the output `y` is the input `y@GRAD`, and the gradient of the input `x` is the output
    `x@GRAD`. The cotangent of an integer or bool output is ignored.
    """
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    with located(f"vjp of {graph.name!r}"):
        chosen = [_float_input(graph, name) for name in names]
        require(len(set(names)) == len(names), f"wrt={names} names an input twice")
        labels = _gradient_names(graph.output_names, graph.input_names)
        cotangents = [_cotangent(label, y, graph) for label, y in zip(labels, graph.outputs, strict=True)]
        seeds = [ops.broadcast_to(dy, y.shape) for dy, y in zip(cotangents, graph.outputs, strict=True)]
        gradients = ops.pull_back(graph.outputs, seeds, chosen)
        return Graph(
            [*graph.inputs, *cotangents],
            [*graph.outputs, *(_keeping_equalities(dx, graph) for dx in gradients)],
            [*graph.output_names, *_gradient_names(names, graph.output_names)],
            name=f"vjp of {graph.name}",
            metadata=graph.metadata,
            guards=graph.guards,
            binders=graph.binders,
        )


def _float_input(graph: Graph, name: str) -> Value:
    require(name in graph.input_names, f"{name!r} is not an input", f"choose from {list(graph.input_names)}")
    x = graph.inputs[graph.input_names.index(name)]
    require(is_float(x.dtype), f"{name!r} is {x.type}, and only floats have gradients")
    return x


def _gradient_names(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """`name@GRAD`, with the suffix repeated where a gradient's gradient would clash."""
    chosen: list[str] = []
    for name in names:
        name += "@GRAD"
        while name in taken or name in chosen:
            name += "@GRAD"
        chosen.append(name)
    return chosen


def _cotangent(name: str, y: Value, graph: Graph) -> Value:
    """An input of y's type. A size that is worked out in the graph, such as h // 2, gets its own symbol."""
    shape = [
        size if isinstance(size, int) or size in graph.symbols else Symbol(f"{name}.shape[{axis}]")
        for axis, size in enumerate(y.shape)
    ]
    return ops.parameter(name, y.dtype, shape)


def _keeping_equalities(dx: Value, graph: Graph) -> Value:
    """Where the graph took two sizes to be equal, so did its gradient: neither may turn out to broadcast."""
    for guard in graph.guards:
        if guard.equal:
            message = f"{guard.message} (for gradients, an axis that broadcasts must be declared with size 1)"
            dx = ops.expect_equal(dx, guard.left, guard.right, message)
    return dx
