"""A variable that a program writes keeps its value for the next run, as it does in Paddle's predictor."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle.static import nn

import oarlock
from oarlock import frontends, inference
from oarlock.cli.graphs import read_graph
from oarlock.driver.cuda.arrays import DeviceArray
from oarlock.driver.cuda.device import Cuda
from oarlock.errors import InputError, Unsupported
from oarlock.runtime.state import State
from tests.cli.support import oarlock as command
from tests.cuda.conftest import driver, simulator, whole_driver  # noqa: F401 (fixtures)
from tests.exporting.support import needs_cc
from tests.paddle_frontend.legacy_api import legacy_op
from tests.paddle_frontend.oracle import FORMATS, assert_same, predictor, static_program
from tests.systems import on_posix


def save(function, format, folder, **inputs):
    """The whole program of `function`. Paddle's own exporter prunes the writes that no output reads."""
    with static_program(format) as (main, startup):
        given = [paddle.static.data(name, *type_) for name, type_ in inputs.items()]
        outputs = paddle.utils.flatten(function(*given))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        if format == "legacy":
            paddle.static.io.prepend_feed_ops(main, list(inputs))
            paddle.static.io.append_fetch_ops(main, [y.name for y in outputs])
            (folder / "model.pdmodel").write_bytes(main.desc.serialize_to_string())
            stored = [v for v in main.list_vars() if isinstance(v, paddle.base.framework.Parameter)]
            paddle.static.save_vars(executor, str(folder), main, stored, filename="model.pdiparams")
        else:
            paddle.static.pir_io.append_pir_fetch_ops(main, [(y, f"y{i}") for i, y in enumerate(outputs)])
            paddle.core.serialize_pir_program(main, str(folder / "model.json"))
            paddle.static.pir_io.save_vars_pir(str(folder), main, filename="model.pdiparams")
    return folder


def variable(*contents, name="total", dtype="float32"):
    array = np.array(contents, dtype)
    start = paddle.nn.initializer.Assign(array)
    return paddle.static.create_parameter(list(array.shape), dtype, name=name, default_initializer=start)


def alias_of(x):
    return x.detach() if paddle.framework.in_pir_mode() else legacy_op("share_data", {"X": x}, {}, x.dtype)


def accumulated(x):
    total = variable(0, 0)
    paddle.assign(total + x, total)
    return total


def delayed(x):
    last = variable(5, 6)
    before = last * 1
    paddle.assign(x, last)
    return before


def swapped(x):
    a, b = variable(1, 2, name="a"), variable(3, 4, name="b")
    old = a * 1
    paddle.assign(b + x, a)
    paddle.assign(old, b)
    return a * 1


def counted(x):
    count = variable(0, dtype="int32")
    paddle.increment(count)
    return count * 1, x * 1


def partly_set(x):
    total = variable(0, 7)
    paddle.assign(paddle.static.setitem(total, 0, total[0] + x[0]), total)
    return total * 1


def grown(x):
    history = variable(9)
    paddle.assign(paddle.concat([history, x]), history)
    return history * 1


def broadcast(x):
    total = variable(1)
    paddle.assign(total + x, total)
    return total * 1


def filtered(x):
    kept = variable(1, 2)
    before, both = kept * 1, paddle.concat([kept, x])
    paddle.assign(paddle.masked_select(both, both > 0), kept)
    return before


def in_a_branch(x):
    total = variable(0, 0)
    before = total * 1

    def add():
        paddle.assign(total + x, total)
        return x * 1

    return before, nn.cond(x[0] > 0, add, lambda: x * 2)


def in_a_loop(x):
    total = variable(0, 0)
    before = total * 1

    def step(i):
        paddle.assign(total + x, total)
        return [i + 1]

    return before, nn.while_loop(lambda i: i < x[:1], step, [paddle.zeros([1])])


def grown_in_a_loop(x):
    history = variable(1)
    before = history * 1

    def step(i):
        paddle.assign(paddle.concat([history, x]), history)
        return [i + 1]

    return before, nn.while_loop(lambda i: i < x[:1], step, [paddle.zeros([1])])


def in_a_ring(x):
    rows, position = variable([0, 0], [0, 0], [0, 0]), variable(0, name="position", dtype="int32")
    paddle.assign(paddle.scatter(rows, position % 3, x.reshape([1, 2])), rows)
    paddle.increment(position)
    return rows * 1


def as_an_axis(x):
    axis, row = variable(0, dtype="int32"), x.reshape([1, 2])
    y = paddle.concat([row, row * 2], axis)
    paddle.assign(1 - axis, axis)
    return y


def as_a_filter(x):
    weight = variable([[[1, 2]]])
    y = paddle.nn.functional.conv2d(x.reshape([1, 1, 1, 2]), weight)
    paddle.assign(weight * 2, weight)
    return y


def normalised(x, training=True, rows=2, shown=True):
    mean, variance = (variable(*[n] * (2 // rows), name=f"statistic{n}") for n in (1, 2))
    scale, bias = (variable(*[n] * (2 // rows), name=f"weight{n}") for n in (3, 4))
    x = x.reshape([rows, -1])
    y = paddle.nn.functional.batch_norm(x, mean, variance, scale, bias, training, momentum=0.75)
    return (y, mean * 1, variance * 1) if shown else y


def in_place(x):
    total = variable(1, 2)
    paddle._C_ops.add_(total, x)
    return paddle._C_ops.scale_(total, 2.0, 0.0, True) * 1


def detached(x):
    total = variable(1, 2)
    alias, before = alias_of(total), total * 1
    paddle.assign(alias + x, alias)
    return before, total * 1


def stored(x, store="set_persistable_value"):
    y = variable(1, 2) * 2
    getattr(paddle._pir_ops, store)(y + x, "total")
    return y


STATEFUL = {
    "a sum that is also the output": accumulated,
    "an input kept for the next run": delayed,
    "two variables that change places": swapped,
    "increment": counted,
    "set_value": partly_set,
    "a length that grows": grown,
    "a length of 1 that broadcasts": broadcast,
    "a length from data": filtered,
    "a write in a branch": in_a_branch,
    "a write in a loop": in_a_loop,
    "a length that grows in a loop": grown_in_a_loop,
    "a ring buffer": in_a_ring,
    "an axis": as_an_axis,
    "a filter": as_a_filter,
    "running statistics": normalised,
    "running statistics of one sample": lambda x: normalised(x, rows=1),
    "a write to an alias": detached,
}
ONLY_PIR = {
    "in-place ops": in_place,
    "shadow_output": stored,
}
STATELESS = {
    "stored statistics": lambda x: normalised(x, training=False),
    "running statistics that nothing reads": lambda x: normalised(x, shown=False),
    "an alias that is only read": lambda x: paddle.concat([alias_of(variable(1, 2)), x]),
}
PROGRAMS = STATEFUL | ONLY_PIR | STATELESS
PAIR = [2], "float32"
FEEDS = np.float32([[1, 3], [-2, 5], [2, -1], [3, 4]])


@pytest.mark.parametrize(
    ("name", "format"), [(n, f) for n in PROGRAMS for f in FORMATS if f == "pir" or n not in ONLY_PIR]
)
def test_a_series_of_runs_matches_paddle(name, format, tmp_path):
    save(PROGRAMS[name], format, tmp_path, x=PAIR)
    theirs, ours = predictor(tmp_path), oarlock.load(tmp_path)
    assert [port.name for port in ours.inputs] == ["x"]
    assert bool(read_graph(frontends.locate(tmp_path), {}).state) == (name not in STATELESS)
    for x in FEEDS:
        outputs = ours.run({"x": x})
        assert len(outputs) == len(ours.outputs)
        assert_same(outputs, theirs({"x": x}))


@pytest.fixture(scope="module", params=FORMATS)
def summing(request, tmp_path_factory):
    return save(accumulated, request.param, tmp_path_factory.mktemp("sum"), x=PAIR)


def step(model):
    """Adds 1 to the model's sum."""
    return model([1, 1])[0]


def test_each_load_starts_afresh_also_from_the_cache(summing, monkeypatch):
    first = oarlock.load(summing)
    assert [step(first) for _ in range(3)] == [1, 2, 3]
    monkeypatch.delattr(frontends, "read")
    second = oarlock.load(summing)
    assert [step(second), step(first), step(second)] == [1, 4, 2]


@pytest.mark.parametrize("program", [accumulated, delayed])
def test_state_shares_no_memory_with_the_callers_arrays(program, tmp_path):
    save(program, "pir", tmp_path, x=PAIR)
    theirs, ours = predictor(tmp_path), oarlock.load(tmp_path)
    for x in FEEDS.copy():
        y = ours(x)
        assert_same([y], theirs({"x": x}))
        x[:] = y[:] = -99


def test_threads_take_turns(summing):
    model = oarlock.load(summing)
    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(step, [model] * 600)) == list(range(1, 601))


def test_profiling_leaves_the_state_alone(summing):
    model = oarlock.load(summing)
    assert step(model) == 1 and model.profile([[1, 1]]) and step(model) == 2


def test_a_copy_goes_on_by_itself(summing):
    model = oarlock.load(summing)
    step(model)
    for twin in pickle.loads(pickle.dumps(model)), copy.copy(model):
        assert [step(twin), step(twin)] == [2, 3]
    assert step(model) == 2


def test_a_graph_keeps_its_state_when_compiled_and_pickled(summing):
    model = oarlock.compile(frontends.read(frontends.locate(summing)))
    assert step(model) == 1 and step(pickle.loads(pickle.dumps(model))) == 2


@on_posix
def test_a_child_that_is_forked_during_a_run_goes_on_from_before_it(summing):
    model, context = oarlock.load(summing), multiprocessing.get_context("fork")
    step(model)
    results = context.SimpleQueue()

    def interrupted(*arguments):
        child = context.Process(target=lambda: results.put(step(model)), daemon=True)
        child.start()
        child.join(60)
        return model._run(*arguments)

    model._state.advance(interrupted, [[5, 5]])
    assert not results.empty() and results.get() == 2
    assert step(model) == 7


def test_clones_share_or_restart_their_state_as_in_paddle(summing):
    def series(engine):
        files = frontends.locate(summing)
        config = engine.Config(str(files.program), str(files.parameters))
        config.switch_ir_optim(False)
        config.set_optimization_level(0)
        config.disable_mkldnn()
        config.disable_glog_info()
        pool = engine.PredictorPool(engine.Config(config), 2)
        first = engine.create_predictor(config)
        return [run(first), *map(run, [first.clone(), first, pool.retrieve(0), pool.retrieve(1)])]

    def run(chosen):
        chosen.get_input_handle("x").copy_from_cpu(np.ones(2, np.float32))
        chosen.run()
        return chosen.get_output_handle(chosen.get_output_names()[0]).copy_to_cpu()[0]

    expected = [1, 1, 2, 1, 1] if (summing / "model.json").exists() else [1, 2, 3, 1, 2]
    assert series(inference) == series(paddle.inference) == expected


def test_a_failed_run_changes_nothing(tmp_path):
    save(lambda x, i: paddle.gather(accumulated(x), i), "pir", tmp_path, x=PAIR, i=([1], "int64"))
    model = oarlock.load(tmp_path)
    assert model([1, 2], [1]) == 2
    for wrong in ([1, 2], [9]), ([1, 2, 3], [0]), ([1, 2],):
        with pytest.raises(InputError):
            model(*wrong)
    assert model([1, 2], [1]) == 4


def test_variants_for_other_shapes_share_the_state(tmp_path):
    def function(x, y):
        history = variable(9)
        paddle.assign(paddle.concat([history, x + y]), history)
        return history * 1

    save(function, "pir", tmp_path, x=([-1], "float32"), y=([-1], "float32"))
    model = oarlock.load(tmp_path)
    for x, y in ([1, 2], [1, 1]), ([1], [3, 4]), ([], [1]), ([6], [0]):
        history = model(x, y)
    assert history.tolist() == [9, 2, 3, 4, 5, 6]


def test_variants_for_other_values_share_the_state(tmp_path):
    def function(x, axis):
        table = variable([1, 2])
        paddle.assign(paddle.concat([table, table + x], axis), table)
        return table * 1

    save(function, "pir", tmp_path, x=([1], "float32"), axis=([1], "int32"))
    theirs, ours = predictor(tmp_path), oarlock.load(tmp_path)
    assert (len(ours.inputs), len(ours.outputs)) == (2, 1)
    for axis in 0, 1, 0:
        feeds = {"x": np.float32([10]), "axis": np.int32([axis])}
        assert_same(ours.run(feeds), theirs(feeds))


@pytest.mark.parametrize("format", FORMATS)
def test_a_variable_that_changes_its_rank_is_refused(format, tmp_path):
    def function(x):
        total = variable(1, 2)
        paddle.assign(paddle.stack([total, x]), total)
        return total * 1

    with pytest.raises(Unsupported, match=r"total is kept between runs.*f32\[2\] into f32\[2, 2\]"):
        oarlock.load(save(function, format, tmp_path, x=PAIR))


def test_a_buffer_of_a_traced_layer(tmp_path):
    class Cache(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", paddle.zeros([3, 2]))

        def forward(self, x):
            self.rows[1:] = self.rows[:-1] * 1
            self.rows[0] = x
            return self.rows.sum(0)

    paddle.jit.save(Cache(), str(tmp_path / "model"), [paddle.static.InputSpec(*PAIR, "x")])
    model = oarlock.load(tmp_path)
    assert [model([n, 0])[0] for n in (1, 2, 4, 8)] == [1, 3, 7, 14]


def test_set_parameter_stores_a_variable(tmp_path):
    """Paddle's own predictor cannot load this."""
    model = oarlock.load(save(lambda x: stored(x, "update_parameter"), "pir", tmp_path, x=PAIR))
    assert [step(model) for _ in range(3)] == [2, 6, 14]


def test_state_on_a_gpu(summing, driver):  # noqa: F811
    model = oarlock.load(summing, target="cuda")
    assert step(model) == 1
    assert isinstance(model(Cuda(0).upload(np.ones(2, np.float32))), DeviceArray)
    assert model([1, 1]).tolist() == [3, 3]


def test_the_commands_know_state_from_inputs_and_outputs(summing, capsys):
    assert "State  total: float32[2]" in command(capsys, "inspect", summing).out
    assert [port["name"] for port in command(capsys, "inspect", summing, "--json").json["inputs"]] == ["x"]
    assert command(capsys, "bench", summing, "--seconds", 0).status == 0
    report = command(capsys, "check", summing, "--json").json
    assert report["ok"] and list(report["errors"]) == ["float64 reference", "Paddle"]


@pytest.mark.parametrize("program", [as_an_axis, grown, delayed])
def test_check_passes_sound_models(program, tmp_path, capsys):
    assert command(capsys, "check", save(program, "pir", tmp_path, x=PAIR)).status == 0


def test_check_notices_state_that_is_lost(summing, capsys, monkeypatch):
    monkeypatch.setattr(State, "advance", lambda self, run, given: run(given, self.arrays)[:-1])
    assert command(capsys, "check", summing, "--no-peer").status == 3


@needs_cc
def test_an_export_refuses_state(tmp_path):
    folder = save(accumulated, "legacy", tmp_path, x=PAIR)
    with pytest.raises(Unsupported, match="an export cannot keep the variables"):
        oarlock.export(folder, tmp_path / "exported")
