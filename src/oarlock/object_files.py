"""The symbols that an object file leaves to the linker, in the formats of Linux, Windows and macOS."""

from __future__ import annotations

import struct
from collections.abc import Iterator


def undefined_symbols(code: bytes) -> set[str]:
    """By their names in C. Text, such as PTX, has none."""
    for magic, read in _FORMATS.items():
        if code.startswith(magic):
            return set(read(code))
    return set()


def _string(code: bytes, at: int) -> str:
    return code[at : code.index(0, at)].decode()


def _of_elf(code: bytes) -> Iterator[str]:
    headers_at, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[headers_at : headers_at + 64 * count]))
    start, size, strings = next(place for kind, *place in sections if kind == 2)  # SHT_SYMTAB
    for at, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
        if at and not section:
            yield _string(code, sections[strings][1] + at)


def _of_coff(code: bytes) -> Iterator[str]:
    at, count = struct.unpack_from("<8xII", code)
    strings = at + 18 * count
    while at < strings:
        name, section, extra_records = struct.unpack_from("<8s4xh3xB", code, at)
        if not section:
            is_long = name.startswith(bytes(4))
            yield (
                _string(code, strings + int.from_bytes(name[4:], "little"))
                if is_long
                else _string(name + b"\0", 0)
            )
        at += 18 * (1 + extra_records)


def _of_mach_o(code: bytes) -> Iterator[str]:
    at = 32
    while (command := struct.unpack_from("<II", code, at))[0] != 2:  # LC_SYMTAB
        at += command[1]
    start, count, strings = struct.unpack_from("<8xIII", code, at)
    for name, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
        if kind == 1:  # N_UNDF | N_EXT
            yield _string(code, strings + name).removeprefix("_")


_FORMATS = {
    b"\x7fELF": _of_elf,
    b"\x64\x86": _of_coff,
    b"\x64\xaa": _of_coff,
    b"\xcf\xfa\xed\xfe": _of_mach_o,
}
