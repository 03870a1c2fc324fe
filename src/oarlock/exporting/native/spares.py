"""A model's frames and results between runs. A thread owns whatever it takes out of a slot."""

from __future__ import annotations

from dataclasses import dataclass

from oarlock import lang
from oarlock.backends.cpu.evaluator.system import system
from oarlock.backends.cpu.evaluator.words import read
from oarlock.exporting.records import Model
from oarlock.lang import Index, Ptr, Val, i64, loop, register, when


@dataclass(frozen=True)
class Spares:
    first: int  # word of the model
    count: int
    discard: str  # the function that frees one, given the model

    def take_from(self, model: Ptr, slot: Index) -> Val:
        return (model + self.first + slot).atomic_update("xchg", 0)

    def take(self, model: Ptr) -> Val:
        """The address of one, or 0."""
        found, slot = register(0), register(0)
        with lang.while_loop(lambda: (found.get() == 0) & (slot.get() < self.count)):
            with when(read(model, self.first + slot.get()) != 0):
                found.set(self.take_from(model, slot.get()))
            slot.set(slot.get() + 1)
        return found.get()

    def put(self, model: Ptr, spare: Ptr) -> None:
        """Frees it if every slot is full."""
        slot = register(0)
        with lang.while_loop(lambda: slot.get() < self.count):
            lang.break_if((model + self.first + slot.get()).compare_exchange(0, spare.address()) == 0)
            slot.set(slot.get() + 1)
        with when(slot.get() == self.count):
            lang.call(self.discard, None, model, spare)

    def discard_all(self, model: Ptr) -> None:
        with loop(self.count) as slot, when((spare := self.take_from(model, slot)) != 0):
            lang.call(self.discard, None, model, lang.pointer_at(spare, i64))


FRAMES = Spares(Model.FRAMES, Model.RESULTS - Model.FRAMES, "discard_frame")
RESULTS = Spares(Model.RESULTS, Model.WORDS - Model.RESULTS, "discard_result")


def new_record(words: Index) -> Ptr:
    """Zeros, or a null pointer."""
    record = lang.pointer_at(system().allocate(8 * words), i64)
    with when(record.address() != 0), loop(words) as i:
        record[i] = 0
    return record


def entries(record: Ptr, field: int) -> tuple[Val, Ptr]:
    """The length and the entries of a list."""
    return record[field], lang.pointer_at(record[field + 1], i64)
