"""Ways to choose the next token: the likeliest, a random one, or the best few for each entry of the batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from oarlock import ops
from oarlock.frontends.onnx.mappers.search.scores import Rules
from oarlock.ir import BOOL, F32, Size, Value, sizes

_UNBORN = -1e9  # the score of all beams but the first, which would otherwise repeat it


class Step(NamedTuple):
    tokens: Value
    parents: Value | None  # the row that each token continues, if not its own
    is_done: Value
    progress: list[Value]


@dataclass(frozen=True)
class Choice:
    """Its progress is the tensors that it carries from one step to the next."""

    rules: Rules
    max_length: Size
    pad_token: int

    def start(self, prompt: Value) -> list[Value]:
        raise NotImplementedError

    def step(self, logits: Value, sequences: Value, progress: list[Value]) -> Step:
        raise NotImplementedError

    def outputs(self, sequences: Value, progress: list[Value]) -> tuple[Value, ...]:
        return (self.padded(sequences),)

    def padded(self, sequences: Value) -> Value:
        rows, length = sequences.shape
        longer = ops.pad_axis(sequences, 1, 0, sizes.maximum(self.max_length - length, 0), self.pad_token)
        return ops.reshape(longer, [rows, sizes.maximum(self.max_length, 0)])


class Greedy(Choice):
    """The end token is written as a pad."""

    def start(self, prompt: Value) -> list[Value]:
        return [ops.full(prompt.shape[:1], False, BOOL)]

    def step(self, logits: Value, sequences: Value, progress: list[Value]) -> Step:
        tokens = self.pick(self.rules.apply(logits, sequences), sequences.shape[1])
        is_done = progress[0] | ops.equal(tokens, self.rules.end_token)
        return Step(ops.where(is_done, self.pad_token, tokens), None, is_done, [is_done])

    def pick(self, scores: Value, position: Size) -> Value:
        return ops.argmax(scores, 1)


@dataclass(frozen=True)
class Nucleus(Greedy):
    """Draws among the likeliest tokens that together have the probability `top_p`."""

    temperature: float
    penalties: Value | None
    top_p: float
    least_kept: int
    filter_value: float
    seed: Value

    def pick(self, scores: Value, position: Size) -> Value:
        scores = scores / self.temperature if self.temperature > 0 else scores
        ranked, order = ops.top_k(scores - self.penalties if self.penalties else scores, scores.shape[1])
        likelier = ops.cumsum(ops.softmax(ranked), 1, exclusive=True)
        is_kept = (likelier < self.top_p) | (ops.iota(scores.shape[1]) < max(self.least_kept, 1))
        key = ops.random_key(0, self.seed, ops.size_tensor(position))
        drawn = ops.random_classes(ops.where(is_kept, ranked, self.filter_value), 1, key)
        return ops.squeeze(ops.take_along_axis(order, drawn, 1), 1)


@dataclass(frozen=True)
class Beams(Choice):
    """Its progress is each beam's sum, the best ended sequences with their merits, and who is done."""

    shape: tuple[Size, Size]  # the batch and the beams
    returned: Size
    length_penalty: Value
    stops_early: bool
    keeps_scores: bool

    def start(self, prompt: Value) -> list[Value]:
        sums = ops.broadcast_to(ops.cast(ops.iota(self.shape[1]) > 0, F32) * _UNBORN, self.shape)
        ended, is_done = self._by_entry(self.padded(prompt)), ops.full([self.shape[0], 1], False, BOOL)
        history = [ops.full([0, *self.shape, 0], 0, F32)] * self.keeps_scores
        return [sums, ended, ops.full(self.shape, -math.inf, F32), is_done, *history]

    def step(self, logits: Value, sequences: Value, progress: list[Value]) -> Step:
        sums, ended, merits, is_done, *history = progress
        (batch, beams), vocabulary = self.shape, logits.shape[1]
        scores = self._by_entry(self.rules.apply(ops.log_softmax(logits), sequences)) + ops.expand_dims(
            sums, 2
        )
        # At most one candidate of each beam ends it, so twice their number leaves enough that go on.
        best, places = ops.top_k(ops.flatten(scores, 1), 2 * beams)
        rows, tokens = places // vocabulary + ops.expand_dims(ops.iota(batch), 1) * beams, places % vocabulary
        is_end = ops.equal(tokens, self.rules.end_token)
        is_offered = is_end & (ops.iota(2 * beams) < beams) & ~is_done
        offers = ops.take(self.padded(sequences), rows)
        ended, merits = self._best(ended, merits, offers, is_offered, self._merit(best, sequences))
        worst, hope = ops.narrow(merits, 1, beams - 1, 1), self._merit(ops.narrow(best, 1, 0, 1), sequences)
        is_done |= worst > -math.inf if self.stops_early else worst >= hope
        going = ops.argsort(ops.cast(is_end, F32), 1, count=beams)
        sums, rows, tokens = (ops.take_along_axis(x, going, 1) for x in (best, rows, tokens))
        history = [
            ops.concat([ops.reshape(past, [past.shape[0], *scores.shape]), ops.expand_dims(scores, 0)])
            for past in history
        ]
        return Step(ops.flatten(tokens), ops.flatten(rows), is_done, [sums, ended, merits, is_done, *history])

    def outputs(self, sequences: Value, progress: list[Value]) -> tuple[Value, ...]:
        sums, ended, merits, is_done, *history = progress
        ranked = self._best(
            ended, merits, self._by_entry(self.padded(sequences)), ~is_done, self._merit(sums, sequences)
        )
        steps = self.max_length - self.rules.prompt_length
        padded = (ops.pad_axis(scores, 0, 0, sizes.maximum(steps - scores.shape[0], 0)) for scores in history)
        return *(ops.narrow(x, 1, 0, self.returned) for x in ranked), *padded

    def _by_entry(self, x: Value) -> Value:
        return ops.reshape(x, [*self.shape, x.shape[1]])

    def _merit(self, sums: Value, sequences: Value) -> Value:
        return sums / ops.cast(ops.size_tensor(sequences.shape[1]), F32) ** self.length_penalty

    def _best(
        self, ended: Value, merits: Value, offers: Value, is_offered: Value, theirs: Value
    ) -> tuple[Value, Value]:
        """The ended sequences and their merits, best first, after some more have been offered."""
        merits = ops.concat([merits, ops.where(is_offered, theirs, -math.inf)], 1)
        merits, order = ops.top_k(merits, self.shape[1])
        return ops.take_along_axis(ops.concat([ended, offers], 1), ops.expand_dims(order, 2), 1), merits
