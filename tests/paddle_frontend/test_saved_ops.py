"""Each op as Paddle's Python API saves it, in both formats, against Paddle's own result."""

import pytest

import oarlock
from oarlock import frontends, ir
from tests.paddle_frontend.api_cases import CASES, CONTROL, PIR_ONLY
from tests.paddle_frontend.oracle import FORMATS, assert_same, save_function

ROWS = [(name, format) for name in CASES for format in FORMATS if format == "pir" or name not in PIR_ONLY]


def saved(name, format, folder):
    function, *feeds = CASES[name]
    return save_function(function, feeds, format, folder / "model")


@pytest.mark.parametrize(("name", "format"), ROWS)
def test_the_graph_means_what_paddle_computes(name, format, tmp_path):
    arrays, expected = saved(name, format, tmp_path)
    graph = frontends.read(frontends.locate(tmp_path))
    ir.verify(graph)
    assert graph.input_names == tuple(arrays)
    assert_same(ir.interpret(graph, list(arrays.values())), expected)


@pytest.mark.parametrize(
    ("name", "format"),
    [pytest.param(*row, marks=[] if row[0] in CONTROL else pytest.mark.slow) for row in ROWS],
)
def test_the_compiled_model_computes_it(name, format, tmp_path):
    arrays, expected = saved(name, format, tmp_path)
    assert_same(oarlock.load(tmp_path).run(arrays), expected)
