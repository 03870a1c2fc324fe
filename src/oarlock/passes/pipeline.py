"""The stages of optimisation, in order."""

from collections.abc import Iterable, Iterator

from oarlock.errors import OarlockError
from oarlock.ir import Graph, verify
from oarlock.passes import (
    activations,
    affine,
    algebra,
    constants,
    identities,
    idioms,
    layout,
    loops,
    movement,
    pruning,
    quantization,
    upsampling,
    weights,
)
from oarlock.passes.engine import Event, Trace, rewrite
from oarlock.passes.rules import Rule

_TIDY = (*constants.RULES, *movement.RULES, *identities.RULES)
# These would hide a layout from the layout stage, or move its transposes back.
_AFTER_LAYOUT = (
    movement.transpose_before_broadcast,
    movement.transpose_ones_by_reshape,
    movement.merge_transposes_across_reshape,
    identities.reshape_last,
)
_FOLD = (*_TIDY, *_AFTER_LAYOUT, *weights.RULES, *affine.RULES, *activations.RULES, *quantization.RULES)

STAGES: dict[str, tuple[Rule, ...]] = {
    "quantize": quantization.FIRST_RULES,
    "simplify": (*_TIDY, *idioms.RULES, affine.divide_by_multiplying, affine.scale_after_product),
    "layout": (*_TIDY, layout.assign_layout),
    "fold": _FOLD,
    "algebra": (*_FOLD, *algebra.RULES, *upsampling.RULES, pruning.drop_dead_channels, *loops.RULES),
}
RULES: dict[str, Rule] = {rule.name: rule for rules in STAGES.values() for rule in rules}


def _find(rule: str | Rule) -> Rule:
    if isinstance(rule, str) and rule not in RULES:
        raise OarlockError(f"there is no rule {rule!r}", hint=f"the rules are {', '.join(RULES)}")
    return RULES[rule] if isinstance(rule, str) else rule


def stages(
    graph: Graph, rules: Iterable[str | Rule] | None = None, trace: Trace | None = None
) -> Iterator[tuple[str, Graph]]:
    """Each stage's name, with the graph after it. See `optimize` for `rules`."""
    chosen = dict.fromkeys(map(_find, RULES if rules is None else rules))
    others = [rule for rule in chosen if RULES.get(rule.name) is not rule]
    original, trace = graph, trace or Trace()
    for name, members in STAGES.items():
        if name == "quantize" and not quantization.is_quantized(graph):
            continue
        graph = rewrite(graph, [*(rule for rule in members if rule in chosen), *others], trace)
        verify(graph, original, blame=f"the stage {name!r}")
        yield name, graph


def optimize(
    graph: Graph,
    rules: Iterable[str | Rule] | None = None,
    *,
    log: list[Event] | None = None,
    limit: int | None = None,
) -> Graph:
    """An equal graph that is cheaper to run. Events are added to `log`; after `limit` firings it stops.

    If `rules` are given, by name or as rules of your own, no others fire. Your own join every stage.

    The result holds for the sizes that pass its guards. For other sizes, specialise `graph`, not the result.
    """
    for _, rewritten in stages(graph, rules, Trace(log, limit)):
        graph = rewritten
    return graph


def fold_constants(graph: Graph) -> Graph:
    """The graph with everything worked out that depends on constants and sizes alone."""
    return rewrite(graph, constants.RULES)
