"""Walks a model's graphs and functions, and hands each node to its mapper."""

from __future__ import annotations

import contextvars
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from oarlock.errors import GraphError, ModelFileError, NeedsValues, Unsupported
from oarlock.frontends import Lengths, ranks
from oarlock.frontends.in_memory import File
from oarlock.frontends.mapping import MOST_AXES, located
from oarlock.frontends.onnx import draws, functions
from oarlock.frontends.onnx.mappers import registry
from oarlock.frontends.onnx.ratios import Assumptions, assumptions
from oarlock.frontends.onnx.registry import Body, inputs_read_as_sizes, small_inputs
from oarlock.frontends.onnx.signature import Interface
from oarlock.frontends.onnx.tensors import array_of, as_constant
from oarlock.frontends.outputs import as_outputs
from oarlock.ir import Array, Graph, Value, is_integer, sizes

_SMALL_COUNTS = range(65)


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function can refer to."""

    values: ChainMap[str, Any]  # tensors, sequences of them, and None for what is left out
    opsets: functions.Opsets
    arguments: Mapping[str, AttributeProto]  # the attributes of the call, inside a function
    place: str

    def __getitem__(self, name: str) -> Any:
        if name and name not in self.values:
            raise ModelFileError(f"nothing defines {name!r}")
        return self.values[name] if name else None


class Importer:
    def __init__(self, model: onnx.ModelProto, path: File | None) -> None:
        if not model.graph.output:
            raise ModelFileError("it has no graph with outputs", hint="is it an ONNX model, and all of one?")
        self.model, self.graph = model, model.graph
        self.path = path
        self.library = functions.Library(model)

    def translate(self, values: Mapping[str, Array], lengths: Lengths) -> Graph:
        stored = {name: len(tensor.dims) for name, tensor in _initializers(self.graph).items()}
        edges = Interface(self.model, stored, self.library.is_seeded, values, lengths)
        place = self.path.name if self.path else self.graph.name
        scope = Scope(ChainMap(edges.contents | edges.constants), functions.opsets_of(self.model), {}, place)
        assumed = Assumptions(sizes.symbols_of(n for x in edges.inputs.values() for n in x.shape))
        context = contextvars.copy_context()
        context.run(small_inputs.set, {name: x for name, x in edges.contents.items() if _is_small(x)})
        context.run(assumptions.set, assumed)
        context.run(draws.counters.set, tuple(edges.state.values()))
        try:
            edges.require_ranks()
            return edges.graph(*context.run(self._outputs, scope), assumed.guards)
        except NeedsValues as need:
            edges.describe_to(need)
            raise

    def _outputs(self, scope: Scope) -> tuple[list[Any], list[tuple[str, Value]]]:
        """The model's results, and the outputs of the graph that stand for them.

        If an op cannot do with symbols, as for a filter's taps, the sizes passed in become numbers.
        """
        inputs_read_as_sizes.set(read := set[str]())
        try:
            results = self._graph(self.graph, scope)
            return results, as_outputs([(info.name, y) for info, y in zip(self.graph.output, results)])
        except (GraphError, Unsupported) as error:
            if isinstance(error, NeedsValues) or not read:
                raise
            raise NeedsValues(tuple(sorted(read)), error.where) from None

    def _graph(self, graph: GraphProto, outer: Scope, *operands: Any) -> list[Any]:
        fed = outer.values if graph is self.graph else ()
        stored = {name: t for name, t in _initializers(graph).items() if name not in fed}
        names = {name: as_constant(array_of(t, self.path)) for name, t in stored.items()}
        if operands:
            names.update(zip((info.name for info in graph.input), operands, strict=True))
        scope = replace(outer, values=outer.values.new_child(names))
        self._nodes(graph.node, scope)
        return [scope[info.name] for info in graph.output]

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        for position in functions.in_order(nodes):
            node = nodes[position]
            where = f"{scope.place}, node {position}, {node.op_type}"
            where += f" {node.name!r}" if node.name else ""
            with located(where):
                results = self._in_each_case(node, replace(scope, place=where))
                if any(node.output[len(results) :]):
                    raise Unsupported(f"it has {len(node.output)} outputs, and can only give {len(results)}")
                if any(isinstance(y, Value) and y.rank > MOST_AXES for y in results):
                    raise Unsupported(f"its result has more than {MOST_AXES} axes")
            scope.values.update(zip(node.output, results, strict=False))

    def _in_each_case(self, node: NodeProto, scope: Scope) -> Sequence[Any]:
        """The node's results for each rank of what it and its subgraphs read."""
        varying = {
            name: x for name in functions.reads(node) if isinstance(x := scope.values.get(name), ranks.Cases)
        }

        def step(*operands: Any) -> Sequence[Any]:
            return self._node(
                node, replace(scope, values=scope.values.new_child(dict(zip(varying, operands))))
            )

        return ranks.apply(step, list(varying.values())) if varying else self._node(node, scope)

    def _node(self, node: NodeProto, scope: Scope) -> Sequence[Any]:
        operands = [scope[name] for name in node.input]
        attributes = {
            a.name: scope.arguments.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
        }
        given = {name: attribute for name, attribute in attributes.items() if attribute is not None}
        name, version = functions.name_of(node), scope.opsets[functions.domain_of(node)]
        if function := self.library.find(node):
            return self._call(function, operands, given, scope)
        if not registry.has(name, version):
            function = functions.standard_body(_with_attributes(node, given), operands, scope.opsets)
            return self._call(function, operands, given, scope)
        mapper = registry.find(name, version)
        named = {name: self._attribute(attribute, scope) for name, attribute in given.items()}
        named.pop("consumed_inputs", None)  # before opset 6, a hint about memory
        if "outputs" in mapper.parameters:
            named["outputs"] = len(node.output)
        return mapper.apply(operands, named)

    def _call(
        self,
        function: FunctionProto,
        operands: Sequence[Any],
        given: Mapping[str, AttributeProto],
        caller: Scope,
    ) -> list[Any]:
        if len(operands) > len(function.input):
            raise ModelFileError(f"{len(operands)} inputs are given, but it takes {len(function.input)}")
        scope = Scope(
            ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))),
            {**caller.opsets, **functions.opsets_of(function)},
            {**{default.name: default for default in function.attribute_proto}, **given},
            caller.place,
        )
        self._nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return Body(attribute.g, partial(self._graph, attribute.g, scope))
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return array_of(value, self.path)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value


def _is_small(x: Any) -> bool:
    """A vector of integers whose length is open may be a list of axes or of sizes."""
    if not isinstance(x, Value):
        return False
    return x.type.count in _SMALL_COUNTS or (x.rank == 1 and is_integer(x.dtype) and not x.type.is_static)


def _initializers(graph: GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {**{t.name: t for t in graph.initializer}, **{t.values.name: t for t in graph.sparse_initializer}}


def _with_attributes(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    copy = onnx.helper.make_node(node.op_type, node.input, node.output, domain=functions.domain_of(node))
    for name, attribute in attributes.items():
        copy.attribute.append(attribute)
        copy.attribute[-1].name = name
    return copy
