"""The ops for attention, against ONNX Runtime. Each must also reach the kernels for attention."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from oarlock.errors import Unsupported
from tests.onnx_frontend.harness import assert_same, interpreted, loaded, onnx_runtime, parse

RNG = np.random.default_rng(0)
BATCH, HEADS, DEPTH, PAST = 2, 4, 16, 5
WIDTH = HEADS * DEPTH


def noise(*shape):
    return RNG.standard_normal(shape, np.float32) / 2


class Stored(np.ndarray):
    """An operand that is in the file."""


def stored(array):
    return np.asarray(array).view(Stored)


def case(op, *operands, outputs=1, **attributes):
    """A model and its feeds. The lengths of sequences and caches are left open."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    feeds = {name: x for name, x in zip(names, operands) if name and not isinstance(x, Stored)}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None if n in (3, 5, 8) else n for n in x.shape]
        )
        for name, x in feeds.items()
    ]
    weights = [numpy_helper.from_array(x, name) for name, x in zip(names, operands) if isinstance(x, Stored)]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    graph = helper.make_graph([node], op, inputs, declared, weights)
    imports = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def flags(*shape):
    """The first key is masked, so under a causal mask the first query sees nothing."""
    return ((RNG.random(shape) < 0.7) & (np.arange(shape[-1]) > 0) | (np.arange(shape[-1]) == 1)).astype(
        np.int32
    )


def attention(mask=None, past=None, bias=None, widths=(WIDTH,) * 3, tokens=3, **attributes):
    weights = stored(noise(24, sum(widths))), stored(noise(sum(widths)))
    operands = noise(BATCH, tokens, 24), *weights, mask, past, bias
    outputs = 1 + (past is not None)
    return case("com.microsoft.Attention", *operands, outputs=outputs, num_heads=HEADS, **attributes)


def quantized(past=None, **attributes):
    x, w = RNG.integers(0, 256, (BATCH, 3, 24), np.uint8), RNG.integers(-60, 60, (24, 3 * WIDTH), np.int8)
    fixed = w, noise(3 * WIDTH), np.float32(0.01), np.float32(RNG.uniform(0.002, 0.004, 3 * WIDTH))
    mask, zeros = flags(BATCH, 3 + PAST * (past is not None)), (np.uint8(120), np.zeros(3 * WIDTH, np.int8))
    operands = x, *map(stored, fixed), mask, *map(stored, zeros), past
    outputs = 1 + (past is not None)
    return case("com.microsoft.QAttention", *operands, outputs=outputs, num_heads=HEADS, **attributes)


def multi_head(*others, tokens=3, keys=(BATCH, 3, WIDTH), **attributes):
    operands = noise(BATCH, tokens, WIDTH), noise(*keys), noise(*keys), stored(noise(3 * WIDTH)), *others
    return case("com.microsoft.MultiHeadAttention", *operands, num_heads=HEADS, **attributes)


def pasts(heads=HEADS, length=PAST, batch=BATCH):
    return noise(batch, heads, length, DEPTH), noise(batch, heads, length, DEPTH)


def angles(half):
    turns = np.arange(40)[:, None] * RNG.random(half)
    return stored(np.float32(np.cos(turns))), stored(np.float32(np.sin(turns)))


def grouped(lengths, tokens, past, *others, total=None, packed=False, outputs=1, **attributes):
    batch, widths = len(lengths), [2 * WIDTH] if packed else [WIDTH, WIDTH // 2, WIDTH // 2]
    projections = [*(noise(batch, tokens, width) for width in widths), None, None][:3]
    caches = (None, None) if past is None else pasts(2, past, batch)
    operands = (
        *projections,
        *caches,
        np.int32(lengths) - 1,
        np.array(total or max(lengths), np.int32),
        *others,
    )
    model, feeds = case(
        "com.microsoft.GroupQueryAttention",
        *operands,
        outputs=max(outputs, 3),
        num_heads=HEADS,
        kv_num_heads=2,
        **attributes,
    )
    del model.graph.output[
        outputs:
    ]  # where rows differ in length, what follows each in the cache is not defined
    return model, feeds


def rotary(shape, positions, half=DEPTH // 2, **attributes):
    return case(
        "com.microsoft.RotaryEmbedding", noise(*shape), np.int64(positions), *angles(half), **attributes
    )


def standard(*others, rank=4, **attributes):
    shapes = [(BATCH, n, 3, DEPTH) if rank == 4 else (BATCH, 3, n * DEPTH) for n in (HEADS, 2, 2)]
    heads = {} if rank == 4 else dict(q_num_heads=HEADS, kv_num_heads=2)
    return case("Attention", *(noise(*shape) for shape in shapes), *others, **heads, **attributes)


NO_ROTARY = None, None, None
STACKED_PAST = noise(2, BATCH, HEADS, PAST, DEPTH)

ATTENTIONS = {
    "Attention with ends": attention(np.int32([3, 2]), scale=0.3),
    "Attention with ends and starts": attention(np.int32([3, 2, 1, 0])),
    "Attention with a mask of pairs": attention(flags(BATCH, 3, 3), mask_filter_value=-2.0),
    "Attention with wider values": attention(
        widths=(WIDTH, WIDTH, 2 * WIDTH), qkv_hidden_sizes=[64, 64, 128]
    ),
    "Attention, causal": attention(
        flags(BATCH, 3), None, noise(1, HEADS, 3, 3), unidirectional=1, mask_filter_value=-3.0
    ),
    "Attention with a past": attention(flags(BATCH, 8), STACKED_PAST, unidirectional=1),
    "Attention for one token": attention(None, STACKED_PAST, tokens=1, unidirectional=1),
    "QAttention": quantized(),
    "QAttention with a past": quantized(STACKED_PAST, unidirectional=1),
    "MultiHeadAttention across": multi_head(np.int32([5, 2]), keys=(BATCH, 5, WIDTH)),
    "MultiHeadAttention across, causal": multi_head(keys=(BATCH, 5, WIDTH), unidirectional=1),
    "MultiHeadAttention to keys in heads": multi_head(keys=(BATCH, HEADS, 5, DEPTH), tokens=1),
    "MultiHeadAttention with a past": multi_head(
        flags(BATCH, 8), noise(BATCH, 1, 3, 8), *pasts(), unidirectional=1, outputs=3
    ),
    "GroupQueryAttention for a prompt": grouped([3, 3], 3, None, outputs=3),
    "GroupQueryAttention for a padded prompt": grouped([3, 1], 3, 0, *angles(8), do_rotary=1),
    "GroupQueryAttention for a token": grouped([6, 6], 1, 5, *angles(8), do_rotary=1, outputs=3),
    "GroupQueryAttention for rows of two lengths": grouped([6, 3], 1, 5, packed=True, scale=0.5),
    "GroupQueryAttention for a second prompt": grouped(
        [8], 3, 5, *angles(8), do_rotary=1, rotary_interleaved=1, outputs=3
    ),
    "GroupQueryAttention in a fixed buffer": grouped([7, 4], 1, 20),
    "GroupQueryAttention with a window and a cap": grouped([8], 3, 5, local_window_size=3, softcap=0.5),
    "GroupQueryAttention with positions": grouped([8], 3, 5, *angles(8), np.int64([[9, 2, 30]]), do_rotary=1),
    "GroupQueryAttention with a prompt's positions": grouped(
        [3], 3, 0, *angles(8), np.int64([[9, 2, 30]]), do_rotary=1
    ),
    "GroupQueryAttention with a bias": grouped([8], 3, 5, *NO_ROTARY, noise(1, HEADS, 3, 8), softcap=0.5),
    "GroupQueryAttention with sinks": grouped([8], 3, 5, *NO_ROTARY, None, stored(noise(HEADS) * 4)),
    "GroupQueryAttention with a smooth softmax": grouped([20], 20, None, smooth_softmax=1),
    "GroupQueryAttention in both directions": grouped([3, 3], 3, None, causal=0),
    "ONNX's Attention": standard(flags(3, 3) > 0, is_causal=1),
    "ONNX's Attention with a past": standard(noise(3, 8), *pasts(2), softcap=2.0, outputs=3),
    "ONNX's Attention on three axes": standard(rank=3, scale=0.2),
}

OTHERS = {
    "MultiHeadAttention's scores": multi_head(flags(BATCH, 8), None, *pasts(), outputs=4),
    "GroupQueryAttention's scores": grouped([8], 3, 5, qk_output=1, softcap=0.5, outputs=4),
    "GroupQueryAttention's weights": grouped([8], 3, 5, qk_output=2, outputs=4),
    "RotaryEmbedding from a position": rotary((BATCH, 3, WIDTH), [7]),
    "RotaryEmbedding of heads": rotary((BATCH, HEADS, 3, DEPTH), [[4, 0, 9], [1, 2, 3]], interleaved=1),
    "RotaryEmbedding of a part": rotary((BATCH, 3, WIDTH), [2], 4, num_heads=HEADS, rotary_embedding_dim=8),
}


@pytest.mark.parametrize("name", ATTENTIONS | OTHERS)
def test_the_op_means_what_it_does_in_onnx_runtime(name):
    model, feeds = (ATTENTIONS | OTHERS)[name]
    assert_same(interpreted(model, feeds), onnx_runtime(model, feeds), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTIONS)
def test_the_op_runs_in_the_kernels_for_attention(name):
    model, feeds = ATTENTIONS[name]
    with loaded(model) as compiled:
        assert_same(compiled.run(feeds), onnx_runtime(model, feeds), atol=1e-5)
        (work, *_) = (t.work for t in compiled.profile(feeds, runs=1) if t.work.name.startswith("attention"))
    is_grouped = name.startswith(("Group", "ONNX"))
    assert [x.shape[1] for x in work.operands[1:3]] == [2 if is_grouped else HEADS] * 2


@pytest.mark.parametrize("packed", [3, 2])
def test_packed_projections_are_those_that_come_apart(packed):
    """ONNX Runtime takes them only on a GPU."""
    parts = [noise(BATCH, 3, WIDTH) for _ in range(3)]
    together = np.stack([x.reshape(BATCH, 3, HEADS, DEPTH) for x in parts[-packed:]], 3)
    apart, joined = (
        case("com.microsoft.MultiHeadAttention", *operands, num_heads=HEADS)
        for operands in (parts, [*parts[:-packed], together])
    )
    assert_same(interpreted(*joined), onnx_runtime(*apart), atol=1e-5)


def test_norms_of_queries_and_keys_are_those_of_each_head():
    """ONNX Runtime takes them only on a GPU."""
    gains = dict(x0=noise(DEPTH), x1=noise(DEPTH))
    model, feeds = grouped([8], 3, 5, *[None] * 7, *map(stored, gains.values()))
    result = interpreted(model, feeds)
    for name, gain in gains.items():
        x = feeds[name].reshape(1, 3, -1, DEPTH)
        feeds[name] = (x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) * gain).reshape(1, 3, -1)
    assert_same(result, onnx_runtime(grouped([8], 3, 5)[0], feeds), atol=1e-5)


def test_rows_of_a_padded_chunk_go_on_from_their_own_lengths():
    model, feeds = grouped([8, 4], 3, 20, *angles(8), *[None] * 7, np.int32([3, 2]), do_rotary=1)
    (result,), (expected,) = interpreted(model, feeds), onnx_runtime(model, feeds)
    assert_same([result[0], result[1, :2]], [expected[0], expected[1, :2]], atol=1e-5)


def test_a_stream_keeps_the_cache_of_grouped_attention_in_place():
    text = """g (float[b, s, 128] x, float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v, int32[b, t] mask)
        => (float y, float present_k, float present_v)
        <int64[1] axes = {1}, int32 one = {1}, int64 last = {1}> {
        lengths = ReduceSum <keepdims = 0> (mask, axes)
        ends = Sub (lengths, one)
        shape = Shape (mask)
        columns = Gather (shape, last)
        total = Cast <to = 6> (columns)
        y, present_k, present_v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
            (x, , , past_k, past_v, ends, total)
    }"""
    model, total = parse(text, domains=["com.microsoft"]), 0
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    cache = dict(zip(["past_k", "past_v"], pasts(2, 0, 1)))
    with loaded(model) as compiled:
        stream = compiled.stream()
    for tokens in 200, 1, 1:
        total += tokens
        feeds = {"x": noise(1, tokens, 128), "mask": np.ones((1, total), np.int32)}
        timings = stream.profile(feeds, runs=1)
        y, cache["past_k"], cache["past_v"] = onnx_runtime(model, feeds | cache)
        assert_same([*stream.run(feeds), *stream.state.values()], [y, *cache.values()], atol=1e-5)
    copied = sum(timing.work.traffic_bytes for timing in timings if "attention" not in timing.work.name)
    assert copied < cache["past_k"].nbytes / 4


def test_a_cache_that_drops_tokens_is_refused():
    with pytest.raises(Unsupported, match="drops old tokens"):
        interpreted(*grouped([6], 1, 5, sliding_window_cache=1, local_window_size=4))
