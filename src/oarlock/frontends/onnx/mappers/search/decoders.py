"""How a search calls its subgraphs, which is fixed by the names and the order of their inputs."""

from collections.abc import Sequence
from typing import Any, Protocol

import onnx

from oarlock import ops
from oarlock.errors import Unsupported
from oarlock.frontends import ranks
from oarlock.frontends.onnx.registry import Body, tensor
from oarlock.frontends.onnx.signature import declared
from oarlock.ir import I32, Size, Value, is_integer, require, sizes


class Decoder(Protocol):
    """It has a row for each beam of each entry of the batch."""

    prompt: Value
    #: What it carries from one step to the next, as it is at first.
    memory: list[Value]
    #: Those after the prompt, if they come with the memory.
    first_logits: Value | None

    def step(self, sequences: Value, memory: list[Value]) -> tuple[Value, list[Value]]:
        """The logits, as [row, token, vocabulary], and the new memory."""

    def reordered(self, memory: list[Value], rows: Value) -> list[Value]: ...


def _called(body: Body, *operands: Any) -> list[Value]:
    return [tensor(ranks.settled(y)) for y in body(*operands)]


def _for_each_beam(x: Value, beams: Size) -> Value:
    copies = ops.broadcast_to(ops.expand_dims(x, 1), [x.shape[0], beams, *x.shape[1:]])
    return ops.flatten(copies, 0, 1)


def _empty_cache(info: onnx.ValueInfoProto, rows: Size) -> Value:
    """Its last axes are [row, head, token, the head's size]."""
    type_ = declared(info).type
    *pair, _, heads, _, size = type_.shape
    require(not sizes.symbols_of([*pair, heads, size]), f"{info.name} must declare its heads and their size")
    return ops.full([*pair, rows, heads, 0, size], 0, type_.dtype)


def _with_rows(x: Value, rows: Size, axis: int = 0) -> Value:
    """Says that a result has the rows of its operands, so that a loop need not treat them as varying."""
    return ops.reshape(x, ops.replaced(x.shape, axis, rows))


class _DecoderOnly:
    """As GPT-2: (ids, positions, mask, *caches) -> (logits, *caches). A cache holds keys and values."""

    first_logits: Value | None = None

    def __init__(self, decoder: Body, ids: Value, mask: Value | None, beams: Size, pad_token_id: int) -> None:
        self._decoder, self.prompt = decoder, _for_each_beam(ids, beams)
        is_token = ops.cast(ops.not_equal(self.prompt, pad_token_id), I32)
        self._mask = _for_each_beam(mask, beams) if mask else is_token
        self._positions = ops.cumsum(is_token, 1, exclusive=True) * is_token
        self._tokens = ops.reduce_sum(is_token, 1, keepdims=True)
        self.memory = [_empty_cache(info, self.prompt.shape[0]) for info in decoder.proto.input[3:]]

    def step(self, sequences: Value, memory: list[Value]) -> tuple[Value, list[Value]]:
        (rows, length), seen = sequences.shape, memory[0].shape[3]
        added = sizes.maximum(length - self.prompt.shape[1], 0)
        positions = ops.concat([self._positions, self._tokens + ops.cast(ops.iota(added), I32)], 1)
        mask = ops.reshape(ops.pad_axis(self._mask, 1, 0, added, 1), sequences.shape)
        new = sizes.maximum(length - seen, 1)
        ids, positions = (ops.narrow(x, 1, seen, new) for x in (sequences, positions))
        logits, *caches = _called(self._decoder, ids, positions, mask, *memory)
        return _with_rows(logits, rows), [_with_rows(cache, rows, 1) for cache in caches]

    def reordered(self, memory: list[Value], rows: Value) -> list[Value]:
        return [ops.take(cache, rows, 1) for cache in memory]


class _AfterEncoder:
    """As T5 and Whisper. The decoder's last inputs are its own caches, then those of the encoder's states.

    The encoder gives the latter. If it takes the prompt, then it gives the logits, its states, and both.
    """

    def __init__(self, encoder: Body, decoder: Body, given: dict[str, Value], beams: Size) -> None:
        names = [info.name for info in encoder.proto.input]
        results = [_for_each_beam(y, beams) for y in _called(encoder, *_named(given, names))]
        self._given = {name: _for_each_beam(x, beams) for name, x in given.items()}
        self._decoder, self.prompt = decoder, self._given["decoder_input_ids"]
        self.first_logits: Value | None = None
        own, rows = len(decoder.proto.output) - 1, self.prompt.shape[0]
        self._inputs, caches = decoder.proto.input[: -2 * own], decoder.proto.input[-2 * own : -own]
        if "decoder_input_ids" in names:
            self.first_logits, self._given["encoder_hidden_states"] = _with_rows(results[0], rows), results[1]
            self.memory = [_with_rows(cache, rows) for cache in results[2:-own]]
        else:
            self.memory = [_empty_cache(info, rows) for info in caches]
        self._across = results[-own:]

    def step(self, sequences: Value, memory: list[Value]) -> tuple[Value, list[Value]]:
        rows, length = sequences.shape
        takes_one = declared(self._inputs[0]).type.shape[1:] == (1,)
        given = self._given | {
            "input_ids": ops.narrow(sequences, 1, length - 1, 1) if takes_one else sequences
        }
        named = _named(given, [info.name for info in self._inputs])
        logits, *caches = (
            _with_rows(y, rows) for y in _called(self._decoder, *named, *memory, *self._across)
        )
        return logits, caches

    def reordered(self, memory: list[Value], rows: Value) -> list[Value]:
        return [ops.take(cache, rows) for cache in memory]


def _named(given: dict[str, Value], names: Sequence[str]) -> list[Value]:
    if unknown := [name for name in names if name not in given]:
        raise Unsupported(f"a search has nothing to pass for {', '.join(unknown)}")
    return [given[name] for name in names]


def decoder_of(
    input: Value,
    mask: Value | None,
    prompt: Value | None,
    beams: Size,
    pad_token_id: int,
    *,
    decoder: Body,
    encoder: Body | None = None,
    decoder_start_token_id: int = -1,
    model_type: int | None = None,
) -> Decoder:
    """`model_type` says nothing that the subgraphs do not."""
    if any(info.name == "past_sequence_length" for info in decoder.proto.input):
        hint = "export it without past_present_share_buffer"
        raise Unsupported("a search cannot keep its caches in buffers of the greatest length", hint)
    if not encoder:
        return _DecoderOnly(decoder, input, mask, beams, pad_token_id)
    given = {
        "encoder_input_ids": input,
        "decoder_input_ids": prompt or ops.full([input.shape[0], 1], decoder_start_token_id, I32),
    }
    if is_integer(input.dtype):  # only the pads before the first token are masked
        begun = ops.scan("maximum", ops.cast(ops.not_equal(input, pad_token_id), I32), 1)
        given["encoder_attention_mask"] = mask or begun
    return _AfterEncoder(encoder, decoder, given, beams)
