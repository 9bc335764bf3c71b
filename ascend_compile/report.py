"""What a compilation did and why, as `report.json`."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ascend_compile.files import write_atomically

FORMAT = 1


@dataclass(frozen=True)
class Setting:
    name: str
    requested: Any
    effective: Any
    reason: str | None = None


@dataclass(frozen=True)
class Remark:
    rule: str
    status: Literal["fused", "missed"]
    reason: str | None
    source: str | None
    kernel: str | None = None
    piece: int | None = None


@dataclass(frozen=True)
class CapturedGraph:
    """One capture size. A PIECEWISE size has `count` graphs, whose figures are added up."""

    mode: str
    tokens: int | None
    launches: int
    bytes_without_reuse: int
    count: int = 1
    model: Literal["target", "drafter"] = "target"


@dataclass(frozen=True)
class CacheStatus:
    status: Literal["hit", "miss", "off"]
    reason: str | None = None


@dataclass
class Memory:
    """`before` and `after` are the peak of live activations around planning, for the largest piece."""

    before: int = 0
    after: int = 0
    pool: int = 0


@dataclass
class Report:
    device: str
    settings: list[Setting] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    graphs: list[CapturedGraph] = field(default_factory=list)
    cache: CacheStatus = CacheStatus("off", "nothing was compiled")
    memory: Memory = field(default_factory=Memory)
    pieces: int = 0
    distinct_pieces: int = 0
    compile_cpu_seconds: float = 0.0

    def set(self, setting: Setting) -> None:
        self.settings = [old for old in self.settings if old.name != setting.name] + [setting]

    def summary(self) -> str:
        def tally(status: str) -> str:
            counts = Counter(remark.rule for remark in self.remarks if remark.status == status)
            rules = ", ".join(f"{rule} {count}" for rule, count in counts.most_common())
            return f"{status} {counts.total()}" + (f" ({rules})" if rules else "")

        sizes = Counter(graph.mode for graph in self.graphs)
        captured = " and ".join(f"{count} {mode}" for mode, count in sizes.items()) or "0"
        why = f" ({self.cache.reason})" if self.cache.reason else ""
        return (
            f"ascend_compile on {self.device}: {tally('fused')}; {tally('missed')}; "
            f"captured {captured} sizes; cache {self.cache.status}{why}"
        )

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_atomically(folder / "report.json", text + "\n")
