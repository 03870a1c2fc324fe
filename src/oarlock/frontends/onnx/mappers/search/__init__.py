"""ONNX Runtime's ops that generate text: a decoder in a loop, with a way to choose each next token."""

from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends.onnx.mappers.search.choices import Beams, Choice, Greedy, Nucleus
from oarlock.frontends.onnx.mappers.search.decoders import Decoder, decoder_of
from oarlock.frontends.onnx.mappers.search.scores import Rules, Timestamps
from oarlock.frontends.onnx.registry import maps
from oarlock.ir import F32, Size, Value, sizes

_IGNORED = {"init_decoder"}  # it means what the first run of `decoder` does


def _search(decoder: Decoder, choice: Choice, vocab_size: int) -> tuple[Value, ...]:
    """Runs until every sequence has ended or is as long as it may be."""

    def advance(logits: Value, sequences: Value, memory: list[Value], progress: list[Value]) -> list[Value]:
        last = ops.cast(ops.squeeze(ops.narrow(logits, 1, logits.shape[1] - 1, 1), 1), F32)
        step = choice.step(
            ops.narrow(last, 1, 0, vocab_size) if vocab_size > 0 else last, sequences, progress
        )
        if step.parents:
            sequences, memory = ops.take(sequences, step.parents), decoder.reordered(memory, step.parents)
        sequences = ops.concat([sequences, ops.expand_dims(ops.cast(step.tokens, sequences.dtype), 1)], 1)
        goes_on = ~ops.reduce_all(step.is_done) & (ops.size_tensor(sequences.shape[1]) < choice.max_length)
        return [goes_on, sequences, *memory, *step.progress]

    def trip(sequences: Value, *state: Value) -> list[Value]:
        logits, memory = decoder.step(sequences, list(state[:count]))
        return advance(logits, sequences, memory, list(state[count:]))

    message = "max_length must be longer than the prompt"
    prompt = ops.expect_at_least(decoder.prompt, choice.max_length, decoder.prompt.shape[1] + 1, message)
    count, progress = len(decoder.memory), choice.start(prompt)
    goes_on, state = ops.constant(True), [prompt, *decoder.memory, *progress]
    if decoder.first_logits:
        goes_on, *state = advance(decoder.first_logits, prompt, decoder.memory, progress)
    sequences, *state = ops.loop(goes_on, trip, state)
    return choice.outputs(sequences, state[count:])


def _one_at_a_time(
    kind: Callable[[Rules, Size, int], Choice],
    input_ids: Value,
    max_length: Size,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    *,
    eos_token_id: int,
    pad_token_id: int,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    **model: Any,
) -> tuple[Value, ...]:
    decoder = decoder_of(input_ids, attention_mask, None, 1, pad_token_id, **model)
    rules = Rules(
        eos_token_id,
        decoder.prompt.shape[1],
        min_length,
        repetition_penalty,
        no_repeat_ngram_size,
        vocab_mask,
        prefix_vocab_mask,
    )
    return _search(decoder, kind(rules, max_length, pad_token_id), vocab_size)


maps("com.microsoft.GreedySearch", ignores=_IGNORED)(partial(_one_at_a_time, Greedy))


@maps("com.microsoft.Sampling", ignores=_IGNORED)
def sampling(
    input_ids: Value,
    max_length: Size,
    *operands: Value | None,
    custom: bool = False,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    presence_penalty: float = 0,
    temperature: float = 1,
    top_p: float = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    presence_mask, seed = (*operands[5:], None, None)[:2]
    kind = partial(
        Nucleus,
        temperature=temperature,
        penalties=presence_mask and ops.cast(presence_mask, F32) * presence_penalty,
        top_p=top_p,
        least_kept=1 if custom else min_tokens_to_keep,
        filter_value=filter_value,
        seed=ops.reshape(seed or ops.constant(0), ()),
    )
    return _one_at_a_time(kind, input_ids, max_length, *operands[:5], **attributes)


@maps(
    "com.microsoft.BeamSearch", "com.microsoft.WhisperBeamSearch", ignores={*_IGNORED, "no_speech_token_id"}
)
def beam_search(
    input_ids: Value,
    max_length: Size,
    min_length: Value | None = None,
    num_beams: Size = 1,
    num_return_sequences: Size = 1,
    length_penalty: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    decoder_input_ids: Value | None = None,
    logits_processor: Value | None = None,
    cross_qk_layer_head: Value | None = None,
    extra_decoding_ids: Value | None = None,
    temperature: Value | None = None,
    *,
    eos_token_id: int,
    pad_token_id: int,
    early_stopping: bool = False,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    outputs: int,
    **model: Any,
) -> tuple[Value, ...]:
    if cross_qk_layer_head or extra_decoding_ids or model.pop("decoder_output_cross_qk", 0):
        raise Unsupported("collecting the cross attention is not supported", hint="export it without that")
    timestamps = Timestamps.of(model, logits_processor)
    input_ids = ops.expect_at_least(
        input_ids, num_beams, sizes.maximum(num_return_sequences, 1), "there are too few beams"
    )
    beams = sizes.maximum(num_beams, 1)
    decoder = decoder_of(input_ids, attention_mask, decoder_input_ids, beams, pad_token_id, **model)
    rules = Rules(
        eos_token_id,
        decoder.prompt.shape[1],
        min_length,
        repetition_penalty,
        no_repeat_ngram_size,
        vocab_mask,
        prefix_vocab_mask,
        temperature,
        timestamps,
    )
    penalty = ops.cast(ops.reshape(length_penalty or ops.constant(1.0), ()), F32)
    shape = input_ids.shape[0], beams
    choice = Beams(
        rules, max_length, pad_token_id, shape, num_return_sequences, penalty, early_stopping, outputs > 2
    )
    sequences, *scores = _search(decoder, choice, vocab_size)
    return sequences, *(ops.cast(y, length_penalty.dtype if length_penalty else F32) for y in scores)
