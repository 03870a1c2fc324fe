"""What a search does to the scores of the next token, as [row, vocabulary], before it chooses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import ops
from oarlock.ir import BOOL, F32, I64, Size, Value, sizes

_FORBIDDEN = float(np.finfo(F32).min)
_LATEST_FIRST_TIMESTAMP = 50


def _marked(tokens: Value, vocabulary: Size) -> Value:
    """Which tokens each row holds. The number `vocabulary` stands for none."""
    marks = ops.scatter_elements(
        ops.full([tokens.shape[0], vocabulary + 1], False, BOOL),
        tokens,
        ops.full(tokens.shape, True, BOOL),
        1,
    )
    return ops.narrow(marks, 1, 0, vocabulary)


def _repeating(sequences: Value, n: int, vocabulary: Size) -> Value:
    """The tokens that would end an n-gram which a row already has."""
    length = sequences.shape[1]
    starts, offsets = ops.iota(sizes.maximum(length - n + 1, 0)), ops.iota(n - 1)
    earlier = ops.take(sequences, ops.expand_dims(starts, 1) + offsets, 1)
    latest = ops.take(sequences, ops.expand_dims(ops.maximum(offsets + (length - n + 1), 0), 0), 1)
    ends = ops.cast(ops.take(sequences, starts + (n - 1), 1), I64)
    return _marked(ops.where(ops.reduce_all(ops.equal(earlier, latest), 2), ends, vocabulary), vocabulary)


@dataclass(frozen=True)
class Timestamps:
    """Whisper's come in pairs, never go back, and win if together they are likelier than any word."""

    is_on: Value
    first: int
    never: tuple[int, ...]
    only_in_prompt: tuple[int, ...]

    @classmethod
    def of(cls, attributes: dict[str, Any], logits_processor: Value | None) -> Timestamps | None:
        """Takes its own out of the attributes."""
        names = "beginning_timestamp", "no_timestamps", "start_of_lm", "translate", "transcribe"
        first, *ids = (attributes.pop(f"{name}_token_id", -1) for name in names)
        if not logits_processor or first < 0:
            return None
        in_prompt = attributes.get("decoder_start_token_id", -1), *ids[2:]
        return cls(ops.equal(ops.reshape(logits_processor, ()), 1), first, tuple(ids[:2]), in_prompt)

    def apply(self, scores: Value, sequences: Value, end_token: int) -> Value:
        def is_among(ids: tuple[int, ...]) -> Value:
            return ops.reduce_any(ops.equal(ops.expand_dims(token, 1), ops.constant(ids, I64)), 1)

        def from_the_end(x: Value, back: int) -> Value:
            return ops.narrow(x, 1, sizes.maximum(x.shape[1] - back, 0), 1)

        token, ids = ops.iota(scores.shape[1]), ops.cast(sequences, I64)
        is_time, were_times = token >= self.first, ids >= self.first
        places = ops.positions(ids.shape, 1)
        has_begun = ops.reduce_any(were_times & (places < ids.shape[1] - 1), 1, keepdims=True)
        is_closed = ~has_begun | from_the_end(were_times, 2)
        is_open = from_the_end(were_times, 1) & ~is_closed
        latest = ops.take_along_axis(
            ids, ops.reduce_max(ops.where(were_times, places, 0), 1, keepdims=True), 1
        )
        forbidden = (
            is_among(self.never)
            | has_begun & is_among(self.only_in_prompt)
            | from_the_end(were_times, 1) & ops.where(is_closed, is_time, token < end_token)
            | is_time & (token < latest + ops.cast(~is_open, I64))
            | ~has_begun & (token > self.first + _LATEST_FIRST_TIMESTAMP)
        )
        allowed = ops.where(forbidden, _FORBIDDEN, scores)
        words, times = ops.split(allowed, 1, [self.first, scores.shape[1] - self.first])
        is_due = ops.logsumexp(times, 1, True) > ops.reduce_max(words, 1, keepdims=True)
        return ops.where(self.is_on, ops.where(is_due & ~is_time, _FORBIDDEN, allowed), scores)


@dataclass(frozen=True)
class Rules:
    end_token: int
    prompt_length: Size
    min_length: Value | None
    repetition_penalty: Value | None
    no_repeat_ngram_size: int
    vocab_mask: Value | None
    prefix_vocab_mask: Value | None  # for the first token of each entry of the batch
    temperature: Value | None = None
    timestamps: Timestamps | None = None

    def apply(self, scores: Value, sequences: Value) -> Value:
        (rows, vocabulary), length = scores.shape, ops.size_tensor(sequences.shape[1])
        if self.repetition_penalty:
            penalty = ops.cast(self.repetition_penalty, F32)
            lowered = ops.where(scores < 0, scores * penalty, scores / penalty)
            scores = ops.where(_marked(sequences, vocabulary), lowered, scores)
        forbidden = ops.constant(False)
        if self.no_repeat_ngram_size > 0:
            forbidden |= _repeating(sequences, self.no_repeat_ngram_size, vocabulary)
        if self.vocab_mask:
            forbidden |= ops.equal(self.vocab_mask, 0)
        if mask := self.prefix_vocab_mask:
            own = ops.take(mask, ops.iota(rows) * mask.shape[0] // rows)
            forbidden |= ops.equal(own, 0) & ops.equal(length, self.prompt_length)
        if self.min_length:
            forbidden |= ops.equal(ops.iota(vocabulary), self.end_token) & (
                length < ops.cast(self.min_length, I64)
            )
        scores = ops.where(forbidden, _FORBIDDEN, scores)
        if self.temperature:
            scores = scores / ops.cast(ops.where(self.temperature > 0, self.temperature, 1), F32)
        return self.timestamps.apply(scores, sequences, self.end_token) if self.timestamps else scores
