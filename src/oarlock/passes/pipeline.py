"""The stages of optimisation, in order."""

from collections.abc import Iterable, Iterator

from oarlock.ir import Graph, verify
from oarlock.passes import (
    activations,
    affine,
    algebra,
    constants,
    identities,
    idioms,
    layout,
    movement,
    weights,
)
from oarlock.passes.engine import Event, Trace, rewrite
from oarlock.passes.rules import Rule

_TIDY = (*constants.RULES, *movement.RULES, *identities.RULES)
_AFTER_LAYOUT = (movement.transpose_ones_by_reshape, identities.reshape_last)
_FOLD = (*_TIDY, *_AFTER_LAYOUT, *weights.RULES, *affine.RULES, *activations.RULES)

STAGES: dict[str, tuple[Rule, ...]] = {
    "simplify": (*_TIDY, *idioms.RULES, affine.divide_by_multiplying),
    "layout": (*_TIDY, layout.assign_layout),
    "fold": _FOLD,
    "algebra": (*_FOLD, *algebra.RULES),
}
RULES: dict[str, Rule] = {rule.name: rule for rules in STAGES.values() for rule in rules}


def stages(
    graph: Graph, rules: Iterable[str] | None = None, trace: Trace | None = None
) -> Iterator[tuple[str, Graph]]:
    """Each stage's name, with the graph after it. Only the named `rules` fire, if any are named."""
    chosen = set(RULES.values() if rules is None else (RULES[name] for name in rules))
    original, trace = graph, trace or Trace()
    for name, members in STAGES.items():
        graph = rewrite(graph, (rule for rule in members if rule in chosen), trace)
        verify(graph, original, blame=f"the stage {name!r}")
        yield name, graph


def optimize(
    graph: Graph,
    rules: Iterable[str] | None = None,
    *,
    log: list[Event] | None = None,
    limit: int | None = None,
) -> Graph:
    """An equal graph that is cheaper to run. Events are added to `log`; after `limit` firings it stops.

    The result holds for the sizes that pass its guards. For other sizes, specialise `graph`, not the result.
    """
    for _, rewritten in stages(graph, rules, Trace(log, limit)):
        graph = rewritten
    return graph


def fold_constants(graph: Graph) -> Graph:
    """The graph with everything worked out that depends on constants and sizes alone."""
    return rewrite(graph, constants.RULES)
