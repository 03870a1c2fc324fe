"""Memory that reports what a GPU would fault on, and what it would get right only by luck."""

import numpy as np

ALIGNMENT_BYTES = 256
FRESH = 255  # as a float of any width, a NaN


def allocation(size_bytes):
    memory = np.full(size_bytes + ALIGNMENT_BYTES, FRESH, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT_BYTES :][:size_bytes]


class Region:
    """Bytes, and who has touched them since the last `settle`. No access is smaller than a cell."""

    def __init__(self, contents, cell_bytes):
        self.start, self.end = contents.ctypes.data, contents.ctypes.data + len(contents)
        self._cells = contents[: len(contents) - len(contents) % cell_bytes].view(f"V{cell_bytes}")
        self._writers, self._reads = None, []

    def _cells_at(self, offsets, size_bytes):
        assert not (offsets & size_bytes - 1).any(), "a misaligned access"
        return offsets[:, None] // self._cells.itemsize + np.arange(size_bytes // self._cells.itemsize)

    def read(self, threads, offsets, size_bytes):
        """A row of bytes for each thread."""
        cells = self._cells_at(offsets, size_bytes)
        self._reads.append((threads, cells))
        return self._cells[cells].view(np.uint8)

    def write(self, threads, offsets, rows):
        """Several threads may write to a cell, if they write the same."""
        cells, values = self._cells_at(offsets, rows.shape[1]), rows.view(self._cells.dtype)
        if self._writers is None:
            self._writers = np.zeros(len(self._cells), np.int32)
        taken = self._by_another(threads, cells)
        agrees = (self._cells[cells[taken]] == values[taken]).all()
        self._cells[cells], self._writers[cells] = values, threads[:, None] + 1
        taken = self._by_another(threads, cells)
        assert agrees and (self._cells[cells[taken]] == values[taken]).all(), "a race between two writes"

    def _by_another(self, threads, cells):
        writers = self._writers[cells]
        return (writers != 0) & (writers != threads[:, None] + 1)

    def check_reads(self):
        """Whichever came first here, a GPU could run a read and another thread's write in either order."""
        reads, self._reads = self._reads, []
        if self._writers is not None:
            assert not any(self._by_another(*read).any() for read in reads), (
                "a race between a read and a write"
            )

    def settle(self):
        """What has been written is now every thread's to read or to overwrite."""
        self.check_reads()
        self._writers = None


class GlobalMemory:
    """The allocations that a kernel may touch. No barrier counts as ordering the accesses to them."""

    def __init__(self, allocations, cell_bytes):
        self.regions = [Region(contents, cell_bytes) for contents in allocations]

    def _by_region(self, addresses, size_bytes):
        """Each region, with which of the accesses lie in it."""
        low, high = int(addresses.min()), int(addresses.max()) + size_bytes
        for region in self.regions:
            if region.start <= low and high <= region.end:
                return [(region, slice(None))]
        parts = [(r, (r.start <= addresses) & (addresses <= r.end - size_bytes)) for r in self.regions]
        assert sum(inside.sum() for _, inside in parts) == len(addresses), "an access out of bounds"
        return [(region, inside) for region, inside in parts if inside.any()]

    def read(self, threads, addresses, size_bytes):
        rows = np.empty((len(threads), size_bytes), np.uint8)
        for region, which in self._by_region(addresses, size_bytes):
            rows[which] = region.read(threads[which], addresses[which] - region.start, size_bytes)
        return rows

    def write(self, threads, addresses, rows):
        for region, which in self._by_region(addresses, rows.shape[1]):
            region.write(threads[which], addresses[which] - region.start, rows[which])


class SharedMemory:
    """That of several blocks. Each sees its own, from address 0 on."""

    def __init__(self, blocks, threads, size_bytes, cell_bytes):
        self._first, self._threads, self._size_bytes = blocks.start, threads, size_bytes
        self._pitch = size_bytes + -size_bytes % ALIGNMENT_BYTES
        self.region = Region(allocation(len(blocks) * self._pitch), cell_bytes)

    def _offsets(self, threads, addresses, size_bytes):
        assert addresses.min() >= 0 and addresses.max() + size_bytes <= self._size_bytes, (
            "an access out of bounds"
        )
        return (threads // self._threads - self._first) * self._pitch + addresses

    def read(self, threads, addresses, size_bytes):
        return self.region.read(threads, self._offsets(threads, addresses, size_bytes), size_bytes)

    def write(self, threads, addresses, rows):
        self.region.write(threads, self._offsets(threads, addresses, rows.shape[1]), rows)
