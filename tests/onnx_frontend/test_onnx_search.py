"""The ops that generate text, around tiny decoders of each kind, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from oarlock.errors import InputError
from tests.onnx_frontend.harness import assert_same, interpreted, loaded, onnx_runtime

VOCABULARY, END, PAD = 24, 5, 0
WEIGHTS = np.random.default_rng(0).standard_normal((4, VOCABULARY, 4), np.float32)
CONSTANTS = dict(
    words=WEIGHTS[0],
    places=WEIGHTS[1],
    head=WEIGHTS[2].T * 2,
    zero=np.int64([0]),
    one=np.int64([1]),
    two=np.int64([2]),
)
CACHE = "float[b, 1, t, 4]"

# In each, the logits depend on all of the caches, and so on how the beams were reordered.
GPT = """decoder (int32[b, s] input_ids, int32[b, s] position_ids, int32[b, u] attention_mask,
        float[2, b, 1, t, 4] past_0) => (float[b, s, 24] logits, float[2, b, 1, u, 4] present_0) {
    word = Gather (words, input_ids)  place = Gather (places, position_ids)  x = Add (word, place)
    head_x = Unsqueeze (x, one)  key = Unsqueeze (head_x, zero)  pair = Concat <axis = 0> (key, key)
    present_0 = Concat <axis = 3> (past_0, pair)
    summed = ReduceSum <keepdims = 0> (present_0, zero)  keys = Squeeze (summed, one)
    mask = Cast <to = 1> (attention_mask)  row = Unsqueeze (mask, one)  context = MatMul (row, keys)
    mixed = Add (x, context)  h = Sin (mixed)  logits = MatMul (h, head)
}"""
_DECODING = """
    x = Gather (words, {ids})  key = Unsqueeze (x, one)
    present_key_self_0 = Concat <axis = 2> ({key})  present_value_self_0 = Concat <axis = 2> ({value})
    every = Concat <axis = 2> (
        present_key_self_0, present_value_self_0, {across}_key_cross_0, {across}_value_cross_0)
    context = ReduceSum <keepdims = 0> (every, two)  mixed = Add (x, context)
    h = Sin (mixed)  logits = MatMul (h, head)
"""
_OWN = f"{CACHE} present_key_self_0, {CACHE} present_value_self_0"
_ACROSS = "float[b, 1, e, 4] present_key_cross_0, float[b, 1, e, 4] present_value_cross_0"
_STATES = """present_key_cross_0 = Unsqueeze (encoder_hidden_states, one)
    present_value_cross_0 = Cos (present_key_cross_0)"""
_TEXT = """source = Gather (places, encoder_input_ids)  mask = Cast <to = 1> (encoder_attention_mask)
    column = Unsqueeze (mask, two)  encoder_hidden_states = Mul (source, column)"""
_MASK = "int32[b, e] encoder_attention_mask"


def encoder(inputs, states, takes_prompt):
    if not takes_prompt:
        return f"encoder ({inputs}) => ({_ACROSS}) {{ {states} {_STATES} }}"
    decoding = _DECODING.format(ids="decoder_input_ids", key="key", value="key", across="present")
    outputs = f"float[b, s, 24] logits, float[b, e, 4] encoder_hidden_states, {_OWN}, {_ACROSS}"
    inputs += ", int32[b, s] decoder_input_ids"
    return f"encoder ({inputs}) => ({outputs}) {{ {states} {_STATES} {decoding} }}"


def decoder(*inputs):
    caches = f"{_OWN}, {_ACROSS}".replace("present", "past")
    decoding = _DECODING.format(
        ids="input_ids", key="past_key_self_0, key", value="past_value_self_0, key", across="past"
    )
    outputs = f"float[b, 1, 24] logits, {_OWN.replace(' t,', ' u,')}"
    return (
        f"decoder ({', '.join(['int32[b, 1] input_ids', *inputs, caches])}) => ({outputs}) {{ {decoding} }}"
    )


def t5(takes_prompt):
    graphs = dict(
        encoder=encoder(f"int32[b, e] encoder_input_ids, {_MASK}", _TEXT, takes_prompt),
        decoder=decoder(_MASK),
    )
    return graphs | dict(model_type=1, decoder_start_token_id=3)


WHISPER = dict(
    encoder=encoder(
        "float[b, e, 4] encoder_input_ids", "encoder_hidden_states = Neg (encoder_input_ids)", True
    ),
    decoder=decoder(),
    model_type=2,
    decoder_start_token_id=6,
    translate_token_id=7,
    transcribe_token_id=8,
    start_of_lm_token_id=9,
    no_timestamps_token_id=10,
    beginning_timestamp_token_id=11,
)
_GREEDY = (
    "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask".split()
)
_BEAMS = [
    *_GREEDY[:3],
    "num_beams",
    "num_return_sequences",
    "length_penalty",
    *_GREEDY[3:],
    "decoder_input_ids",
    "logits_processor",
]
OPERANDS = {
    "GreedySearch": _GREEDY,
    "Sampling": [*_GREEDY, "presence_mask", "seed"],
    "BeamSearch": _BEAMS,
    "WhisperBeamSearch": [*_BEAMS, "", "", "temperature"],
}


def search(op, feeds, outputs=1, **attributes):
    for name in attributes.keys() & {"encoder", "decoder"}:
        attributes[name] = graph = onnx.parser.parse_graph(attributes[name])
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in CONSTANTS.items())
    operands, results = [name * (name in feeds) for name in OPERANDS[op]], [f"y{i}" for i in range(outputs)]
    node = helper.make_node(
        op, operands, results, domain="com.microsoft", eos_token_id=END, pad_token_id=PAD, **attributes
    )
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if x.ndim > 1 else x.shape
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], op, inputs, map(helper.make_empty_tensor_value_info, results))
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=10,
    )


def drawn(op, seed, batch):
    """Feeds for every option. The prompts are padded on the left."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, VOCABULARY, (batch, 4), np.int32) * (np.arange(4) >= rng.integers(0, 3, (batch, 1)))
    feeds = dict(
        input_ids=ids,
        max_length=rng.integers(5, 16, 1, np.int32),
        min_length=rng.integers(0, 8, 1, np.int32),
        num_beams=(beams := rng.integers(1, 5, 1, np.int32)),
        num_return_sequences=(beams + 1) // 2,
        length_penalty=np.float32([rng.choice([0, 1, 1.6])]),
        repetition_penalty=np.float32([rng.choice([1, 1.3])]),
        vocab_mask=np.int32(np.arange(VOCABULARY) != rng.integers(6, VOCABULARY)),
        prefix_vocab_mask=np.int32(rng.random((batch, VOCABULARY)) < 0.8),
    )
    if op == "WhisperBeamSearch":
        feeds |= dict(
            input_ids=rng.standard_normal((batch, 3, 4), np.float32),
            decoder_input_ids=np.int32([[6, 8]] * batch),
            logits_processor=np.int32([seed % 2]),
            temperature=np.float32([rng.choice([1, 0.7])]),
        )
    return {name: x for name, x in feeds.items() if name in OPERANDS[op]}


SEARCHES = {
    "greedy": ("GreedySearch", dict(decoder=GPT, no_repeat_ngram_size=2)),
    "a draw from the likeliest token alone": (
        "Sampling",
        dict(decoder=GPT, top_p=1e-4, min_tokens_to_keep=1, temperature=0.8),
    ),
    "beams": ("BeamSearch", dict(decoder=GPT, outputs=2)),
    "beams that stop early": (
        "BeamSearch",
        dict(decoder=GPT, outputs=2, early_stopping=1, no_repeat_ngram_size=3),
    ),
    "beams after an encoder": ("BeamSearch", t5(takes_prompt=False) | dict(outputs=2)),
    "beams after an encoder that begins to decode": ("BeamSearch", t5(takes_prompt=True) | dict(outputs=2)),
    "Whisper's beams": ("WhisperBeamSearch", WHISPER | dict(outputs=2)),
}


def entry_by_entry(model, feeds):
    """In a batch, ONNX Runtime decides whether an entry is done by the scores of another."""
    alone = (
        onnx_runtime(model, {name: x[i : i + 1] if x.ndim > 1 else x for name, x in feeds.items()})
        for i in range(len(feeds["input_ids"]))
    )
    return list(map(np.concatenate, zip(*alone)))


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_finds_what_onnx_runtime_finds(name):
    op, attributes = SEARCHES[name]
    for seed in range(4):
        model = search(op, feeds := drawn(op, seed, batch=2), **attributes)
        assert_same(interpreted(model, feeds), entry_by_entry(model, feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SEARCHES)
def test_one_compilation_serves_every_batch_length_and_number_of_beams(name, builds):
    op, attributes = SEARCHES[name]
    with loaded(model := search(op, drawn(op, 0, 1), **attributes)) as ours:
        for seed in range(40):
            feeds = drawn(op, seed, batch=1 + seed % 3)
            assert_same(ours.run(feeds), entry_by_entry(model, feeds), rtol=1e-4, atol=1e-4)
        assert builds == [{}]
        with pytest.raises(InputError, match="max_length must be longer than the prompt"):
            ours.run(feeds | dict(max_length=np.int32([1])))


def test_the_scores_of_every_step():
    feeds = drawn("BeamSearch", 1, batch=2) | dict(max_length=np.int32([7]), min_length=np.int32([7]))
    model = search("BeamSearch", feeds, decoder=GPT, outputs=3)
    assert_same(interpreted(model, feeds), onnx_runtime(model, feeds), rtol=1e-4, atol=1e-4)


def test_sampling_draws_as_onnx_runtime_does_and_repeats_with_its_seed():
    feeds = dict(input_ids=np.int32([[7, 2]] * 4000), max_length=np.int32([3]), seed=np.int32([1]))
    model = search("Sampling", feeds, decoder=GPT, top_p=0.8, temperature=2.0, min_tokens_to_keep=1)
    ours, again, other = (interpreted(model, feeds | dict(seed=np.int32([seed])))[0] for seed in (1, 1, 2))
    assert np.array_equal(ours, again) and not np.array_equal(ours, other)
    shares = [
        np.bincount(y[:, 2], minlength=VOCABULARY) / len(y) for y in (ours, *onnx_runtime(model, feeds))
    ]
    np.testing.assert_array_equal(*np.sign(shares))
    np.testing.assert_allclose(*shares, atol=0.04)
