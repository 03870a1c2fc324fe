"""In kernel code a Python `for` unrolls, and only `with` opens a loop or a branch of the machine."""

import ast
from pathlib import Path

from oarlock import backends

CONTROL = {"loop", "while_loop", "when", "otherwise", "whole_vectors", "looping"}


def own_nodes(node):
    """All that lies in it, but for the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from own_nodes(child)


def opens_control(statement):
    calls = (item.context_expr for item in statement.items if isinstance(item.context_expr, ast.Call))
    return any(ast.unparse(call.func).rpartition(".")[2] in CONTROL for call in calls)


def test_no_generator_yields_inside_a_loop_or_branch_of_the_machine():
    offenders = [
        f"{path.name}: {function.name}"
        for path in Path(backends.__file__).parent.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(function, ast.FunctionDef)
        and "contextmanager" not in map(ast.unparse, function.decorator_list)
        for statement in own_nodes(function)
        if isinstance(statement, ast.With) and opens_control(statement)
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(statement))
    ]
    assert offenders == []
