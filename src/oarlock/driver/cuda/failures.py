"""How the kernels of a plan report a bad index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from oarlock.backends.cuda.gpu import VECTOR_BYTES
from oarlock.backends.cuda.kernel import ERROR_WORD, GridLaunch
from oarlock.driver.cuda.device import Cuda
from oarlock.errors import BAD_INDEX, InputError


class Failures:
    """Each launch that can fail has an error word of its own, so that the first to fail can be named."""

    def __init__(self, launches: Iterable[GridLaunch], cuda: Cuda) -> None:
        self._launches = [x for x in launches if any(argument is ERROR_WORD for argument in x.arguments)]
        self._driver, self._zeros = cuda.driver, np.zeros((len(self._launches), VECTOR_BYTES), np.uint8)
        self._words = cuda.upload(self._zeros) if self._launches else None
        self._are_clear = True

    def address(self, launch: GridLaunch) -> int:
        assert self._words
        return self._words.address + VECTOR_BYTES * [x is launch for x in self._launches].index(True)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Around a run. One that failed or was interrupted may have left words set."""
        if self._words and not self._are_clear:
            self._driver.write(self._words.address, self._zeros)
        self._are_clear = False
        yield
        if self._words and (has_failed := np.asarray(self._words).any(axis=1)).any():
            work = self._launches[int(has_failed.argmax())].work
            raise InputError(BAD_INDEX.format(work.name), where=work.where)
        self._are_clear = True
