"""The published models, on small inputs, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import oarlock
from benchmarks import text, zoo
from oarlock import ir
from oarlock.frontends.onnx import read
from tests.onnx_frontend.harness import onnx_runtime

IDS = np.random.default_rng(0).integers(1, 100, (2, 9))
FEEDS = {
    "v4-det": lambda: {"x": text.page_batch(1, 96, 128)},
    "v4-rec": lambda: {"x": text.line_batch(2, 160)[0]},
    "cls": lambda: {"x": text.line_batch(2, 192)[0]},
    "v6-det": lambda: {"x": text.page_batch(1, 96, 128)},
    "v6-rec": lambda: {"x": text.line_batch(2, 160)[0]},
    "minilm": lambda: dict(input_ids=IDS, attention_mask=np.tri(2, 9, 7, np.int64), token_type_ids=IDS % 2),
    "piper": lambda: dict(input=IDS[:1], input_lengths=np.array([9]), scales=np.float32([0, 1, 0])),
}
COMPILED_IN_CI = {"minilm"}


def assert_close(result, path, feeds):
    (expected,) = onnx_runtime(path, feeds)
    assert result.shape == expected.shape
    assert np.linalg.norm(result - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FEEDS)
def test_model_is_read_correctly(name):
    path, feeds = zoo.path(name, "onnx"), FEEDS[name]()
    graph = read(path)
    assert any(node.op.opaque for node in graph.nodes) == (name == "piper")
    assert_close(*ir.interpret(graph, [feeds[name] for name in graph.input_names]), path, feeds)


@pytest.mark.parametrize(
    "name", [name if name in COMPILED_IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in FEEDS]
)
def test_model_runs_compiled(name):
    path, feeds = zoo.path(name, "onnx"), FEEDS[name]()
    assert_close(*oarlock.load(path).run(feeds), path, feeds)


def assert_all_close(model, path, feeds):
    for result, expected in zip(model.run(feeds), onnx_runtime(path, feeds), strict=True):
        assert result.shape == expected.shape
        assert np.linalg.norm(result - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.slow
def test_detr_runs_ten_picture_sizes_with_one_compilation(builds, rng):
    model = oarlock.load(path := zoo.path("detr"))
    for h, w in [(1, 1), (20, 90), (90, 20), *rng.integers(33, 200, (7, 2))]:
        feeds = dict(
            pixel_values=rng.normal(size=(1, 3, h, w)).astype("f"), pixel_mask=np.ones((1, 64, 64), int)
        )
        assert_all_close(model, path, {port.name: feeds[port.name] for port in model.inputs})
    assert builds == [{}]


@pytest.mark.slow
def test_both_branches_of_whispers_decoder_are_ready_after_load(builds, rng):
    model = oarlock.load(path := zoo.path("whisper-decoder"))
    for tokens, past in [(4, 0), (1, 4), (1, 5)]:
        feeds = dict(
            input_ids=IDS[:1, :tokens],
            encoder_hidden_states=rng.normal(size=(1, 1500, 384)).astype("f"),
            use_cache_branch=np.array([past > 0]),
            cache_position=np.arange(past, past + tokens),
        )
        for name in (port.name for port in model.inputs if port.name.startswith("past")):
            feeds[name] = rng.normal(size=(1, 6, 1500 if past and "encoder" in name else past, 64)).astype(
                "f"
            )
        assert_all_close(model, path, {port.name: feeds[port.name] for port in model.inputs})
    assert builds == [{}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "distilgpt2"])
def test_a_stream_of_beams_follows_a_decoder_that_is_fed_its_cache(name):
    model = oarlock.load(path := zoo.path(name))
    stream, ids, mask = model.stream(), IDS, np.ones((2, 0), np.int64)
    pasts = [port for port in model.inputs if port.name.startswith("past")]
    cache = {port.name: np.zeros((2, port.shape[1], 0, 64), np.float32) for port in pasts}
    for rows in [1, 0, 0], [2, 2, 1], [0]:
        mask = np.hstack([mask, np.ones_like(ids)])
        feeds = dict(input_ids=ids, attention_mask=mask, position_ids=mask.cumsum(1)[:, -ids.shape[1] :] - 1)
        (logits,), (expected, *presents) = stream.run(feeds), onnx_runtime(path, feeds | cache)
        assert np.linalg.norm(logits - expected) <= 1e-4 * np.linalg.norm(expected)
        stream.reorder(rows)
        cache = {name: present[rows] for name, present in zip(cache, presents, strict=True)}
        ids, mask = expected[rows, -1:].argmax(2) + np.arange(len(rows))[:, None], mask[rows]


@pytest.mark.slow
def test_a_stream_carries_sileros_state(rng):
    stream = oarlock.load(path := zoo.path("silero")).stream({"stateN": "state"})
    state = np.zeros((2, 3, 128), np.float32)
    for _ in range(4):
        feeds = {"input": rng.normal(0, 0.1, (3, 576)).astype("f"), "sr": np.array(16000)}
        expected, state = onnx_runtime(path, feeds | {"state": state})
        np.testing.assert_allclose(stream.run(feeds), [expected], atol=1e-5)


@pytest.mark.slow
def test_the_published_quantised_kokoro_speaks(rng):
    """One flipped rounding changes the phases of its sound, so only its text encoder can agree closely."""
    proto = onnx.load(zoo.path("kokoro-quantized"))
    encoded = next(node.output[0] for node in proto.graph.node if node.op_type == "DynamicQuantizeLSTM")
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(encoded))
    tokens = np.int64([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]])
    feeds = dict(input_ids=tokens, style=rng.normal(0, 0.1, (1, 256)).astype("f"), speed=np.float32([1]))
    sound, encoding = oarlock.load(proto.SerializeToString()).run(feeds)
    their_sound, their_encoding = onnx_runtime(proto, feeds)
    assert np.linalg.norm(encoding - their_encoding) < 1e-2 * np.linalg.norm(their_encoding)
    assert np.isfinite(sound).all() and sound.size == pytest.approx(their_sound.size, rel=0.1)
