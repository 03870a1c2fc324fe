"""Reading and writing the records of `program.records`."""

from oarlock import lang
from oarlock.lang import Index, Ptr, Val, i64
from oarlock.program.records import Frame

WORDS = lang.Pointer(i64)


def follow(record: Ptr, field: Index) -> Ptr:
    return lang.pointer_at(record[field], i64)


def read(record: Ptr, field: Index) -> Val:
    return (record + field).atomic_load()


def write(record: Ptr, field: Index, value: Index) -> None:
    (record + field).atomic_store(value)


def listed(frame: Ptr, field: Index) -> tuple[Val, Ptr]:
    """The length and the entries of one of the table's lists."""
    start = follow(frame, Frame.TABLE) + frame[field]
    return start[0], start + 1


def rounded_up(size: Val, multiple: Index) -> Val:
    """`multiple` is a power of two."""
    return (size + (multiple - 1)) & -multiple
