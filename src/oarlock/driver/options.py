"""The choices that a model is compiled and run with."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from oarlock.backends.cpu.isa import Isa
from oarlock.driver.targets import TARGETS
from oarlock.errors import OarlockError

PRECISIONS = ("fp32", "bf16", "int8")


@dataclass(frozen=True)
class Options:
    threads: int | None = None  # None: every usable core
    precision: str = "fp32"
    target: str = "cpu"
    isa: Isa | None = None  # None: the widest that the machine runs, or the one that OARLOCK_ISA names
    passes: tuple[str, ...] | None = None  # the only rules that may fire; None: all
    kept: tuple[tuple[str, str], ...] = ()  # in a stream: each state's input and output

    def __post_init__(self) -> None:
        if self.threads is not None and not (isinstance(self.threads, Integral) and self.threads > 0):
            raise OarlockError(f"threads must be a positive integer or None, not {self.threads!r}")
        for name, choices in (("precision", PRECISIONS), ("target", tuple(TARGETS))):
            if (value := getattr(self, name)) not in choices:
                raise OarlockError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.precision not in TARGETS[self.target].precisions:
            hint = "on a GPU, leave it out: the model's own float16 and bfloat16 tensors still work"
            raise OarlockError(f"precision={self.precision!r} is for the CPU only", hint)
