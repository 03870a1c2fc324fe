"""What a race measures, and the figures that follow from it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.engines import Settings

FP32_LIMIT = 2e-4
"""Two engines that are each within 1e-4 of the truth are within this relative L2 distance of each other."""
QUANTIZED_MARGIN = 1.5
"""How many times as far from the float model as ONNX Runtime's a quantised model's outputs may be."""


@dataclass
class Entry:
    """How one engine did on one row."""

    ms: float | None = None
    peak_mb: float | None = None
    error: float | None = None
    """The relative L2 distance of its outputs from the reference engine's in fp32."""
    failure: str | None = None


@dataclass
class Row:
    name: str
    title: str
    size: str
    goal: float | None
    entries: dict[str, Entry]
    floor_ms: float | None = None

    @property
    def ours(self) -> Entry:
        return self.entries.get("oarlock", Entry())

    @property
    def peers(self) -> list[Entry]:
        return [entry for engine, entry in self.entries.items() if engine != "oarlock" and entry.ms]

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        if not self.peers or not self.ours.ms or self.ours.failure:
            return None
        return min(peer.ms for peer in self.peers) / self.ours.ms

    @property
    def share_of_floor(self) -> float | None:
        return self.floor_ms / self.ours.ms if self.floor_ms and self.ours.ms else None


@dataclass
class Results:
    command: str
    machine: str
    versions: dict[str, str]
    settings: Settings
    peak_gflops: float | None
    rows: list[Row] = field(default_factory=list)

    @property
    def engines(self) -> list[str]:
        return list(dict.fromkeys(engine for row in self.rows for engine in row.entries))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        rows = [
            Row(**row | {"entries": {engine: Entry(**entry) for engine, entry in row["entries"].items()}})
            for row in saved["rows"]
        ]
        return cls(**saved | {"settings": Settings(**saved["settings"]), "rows": rows})
