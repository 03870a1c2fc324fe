"""`oarlock check`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from oarlock import frontends
from oarlock.api import compile, local_path
from oarlock.cli import parameters as p
from oarlock.cli.diagnosis import diagnose, relative_error
from oarlock.cli.graphs import draws_numbers, nodes_within, read_graph, with_fixed_draws
from oarlock.cli.peers import peer_for
from oarlock.cli.terminal import print_json, print_table, say, status
from oarlock.ir import BF16, F16, Array, Graph, interpret

REFERENCE = "float64 reference"
DIFFERENT = 3  # the exit status


def check(
    path: p.ModelPath,
    inputs: p.Inputs = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The largest relative L2 error to accept. The default is 1e-4, or more for half precision.",
        ),
    ] = None,
    peer: Annotated[
        bool, typer.Option(help="Also compare with Paddle or ONNX Runtime, if installed.")
    ] = True,
    mean: p.Mean = "0",
    std: p.Std = "1",
    bgr: p.Bgr = False,
    threads: p.Threads = None,
    precision: p.Precision = "fp32",
    target: p.Target = "cpu",
    as_json: p.AsJson = False,
) -> None:
    """Compare a model with the reference, and trace any difference."""
    pictures = p.normalisation(mean, std, bgr)
    model = p.open_model(path, threads, precision, target)
    feeds = p.sample_inputs(model, inputs, pictures)
    files = frontends.locate(local_path(path))
    with status("Running the reference interpreter"):
        graph = read_graph(files, feeds)
        if is_random := draws_numbers(graph):
            graph = with_fixed_draws(graph)
            model = compile(graph, threads, precision, target)
        # A second run shows what the first has left, unless the graph was read for the first state alone.
        runs = 2 if graph.state and all(map(graph.users.get, graph.inputs[len(feeds) :])) else 1
        for _ in range(runs):
            outputs = model.run(feeds)
        given, state = [port.accept(feeds[port.name]) for port in model.inputs], list(graph.state)
        for _ in range(runs):
            arrays = given + [array.astype(initial.dtype) for array, initial in zip(state, graph.state)]
            expected = interpret(graph, arrays, precise=True)
            expected, state = expected[: len(outputs)], expected[len(outputs) :]

    def errors_against(others: list[Array]) -> dict[str, float]:
        return {
            port.name: relative_error(a, b) for port, a, b in zip(model.outputs, outputs, others, strict=True)
        }

    errors, notes = {REFERENCE: errors_against(expected)}, []
    name, run_peer = peer_for(files)
    if peer and is_random:
        notes.append(f"{name} draws other random numbers, so it was not compared.")
    elif peer and run_peer:
        try:
            errors[name] = errors_against(run_peer(files, feeds, runs))
        except Exception as failure:  # another engine's errors have no common base
            notes.append(f"{name} could not run the model: {str(failure).strip()}")
    elif peer:
        notes.append(f"{name} is not installed, so it was not compared.")

    if tolerance is None:
        tolerance = _usual_tolerance(graph, precision)
    differing = [judge for judge, found in errors.items() if max(found.values(), default=0) > tolerance]
    report: dict[str, Any] = {"ok": not differing, "tolerance": tolerance, "errors": errors, "notes": notes}
    if REFERENCE in differing:
        with status("Tracing the difference"):
            as_is = partial(compile, threads=threads, precision=precision, target=target, passes=[])
            report["culprit"] = asdict(diagnose(graph, arrays, tolerance, as_is))
    elif differing:
        notes.append(f"Oarlock and {name} read the file differently.")
    (print_json if as_json else _print)(report)
    raise typer.Exit(DIFFERENT if differing else 0)


def _usual_tolerance(graph: Graph, precision: str) -> float:
    """By the narrowest floats that the model computes with."""
    computed = (node for node in nodes_within(graph) if node.op.arithmetic)
    dtypes = {value.dtype for node in computed for value in node.outputs}
    return 1e-1 if precision == "bf16" or BF16 in dtypes else 1e-2 if F16 in dtypes else 1e-4


def _print(report: dict[str, Any]) -> None:
    errors = report["errors"]
    print_table(
        {"Output": "left", **{f"Error against {judge}": "right" for judge in errors}},
        ((name, *(f"{found[name]:.1e}" for found in errors.values())) for name in errors[REFERENCE]),
    )
    say("\n".join(["", *report["notes"]]))
    say(f"{'Agrees to within' if report['ok'] else 'DIFFERS by more than'} {report['tolerance']:.0e}.")
    if culprit := report.get("culprit"):
        say(f"Cause ({culprit['kind']}): {culprit['explanation']}.")
        if culprit["value"]:
            say(f"First value to diverge: {culprit['value']} {culprit['where']}".rstrip())
