"""What a compilation did and why, as `report.json`."""

import contextlib
import functools
import json
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

from ascend_compile.files import InputError, as_type, read_versioned, write_atomically
from ascend_compile.timing.step import DecodeStep, StepComparison, compare
from ascend_compile.timing.timeline import Timeline

FORMAT = 1
_STOCK_HAS_A_PASS = (
    "add_rms_norm",
    "norm_cast",
    "norm_quant",
    "qk_norm_rope",
    "scale_add",
    "matmul_reduce_scatter",
)
"""Stock's passes for these fire on some models only, and a server cannot tell on which."""
_NO_FLAG = (
    "No flag changes this: it follows from the model's code. The unfused ops run, with the same results."
)
T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    """One setting: what was asked, what took effect, and why they differ."""

    name: str
    requested: object
    effective: object
    reason: str | None = None


class FusionMark(TypedDict, total=False):
    """Marks the nodes of one kernel, for the dump. Only a generated kernel has the last two."""

    rule: str
    id: str
    covers: Sequence[str]
    program: str
    buffer_bytes: int


class Refusal(NamedTuple):
    """Why a fusion or a capture was not made, and what a user can do about it."""

    reason: str
    advice: str | None = None
    kind: Literal["declined", "failed", "slower"] = "declined"
    """The last two are verdicts of the self-check."""


@dataclass(frozen=True)
class Remark:
    """One place where a rule fused, or nearly did."""

    rule: str
    status: Literal["fused", "missed"]
    reason: str | None
    source: str | None
    kernel: str | None = None
    piece: int | None = None
    includes: Sequence[str] = ()
    """The rules whose results this fusion took in."""
    cost: int | None = None
    """The launches that a miss costs, where the whole pattern was found."""
    tokens: Sequence[int] | None = None
    """The smallest and the largest batch that its piece was compiled for."""
    cost_us: float | None = None
    """An estimate of the microseconds that a miss adds to a decode step on an NPU, where a dump can tell."""
    advice: str | None = None
    """What a user can do about a miss."""
    is_kept: bool = False
    """The model ran this one kernel already, so it is no gain against stock."""
    lines: Sequence[str] = ()
    """Every line of the model that a generated kernel takes in."""
    has_failed: bool = False
    """Whether the miss comes from a crash of ours, or from a wrong result in the self-check."""

    @classmethod
    def miss(cls, rule: str, refusal: Refusal, source: str | None = None, **more: Any) -> "Remark":
        advice, has_failed = refusal.advice or _NO_FLAG, refusal.kind == "failed"
        return cls(rule, "missed", refusal.reason, source, advice=advice, has_failed=has_failed, **more)


@dataclass(frozen=True)
class CapturedGraph:
    """One capture size. A PIECEWISE size has `count` graphs, whose figures are added up."""

    mode: str
    tokens: int | None
    launches: int
    bytes_without_reuse: int = 0
    count: int = 1
    model: Literal["target", "drafter"] = "target"
    estimated: bool = False
    """Nothing was captured: the figures are those of the compiled pieces, without attention."""


@dataclass(frozen=True)
class Leftover:
    """A launch that stays inside an op which Dynamo cannot see into, such as attention or the experts."""

    inside: str
    """That op, such as `vllm::mla_forward`."""
    op: str
    source: str | None
    reason: str
    count: int
    """How often one step makes it."""


@dataclass(frozen=True)
class Timing:
    """What the self-check measured on the device, in microseconds of a replayed graph."""

    rule: str
    kernel: str
    tokens: int | None
    kernel_us: float
    original_us: float
    """For the nodes that the kernel replaces."""


@dataclass(frozen=True)
class CacheStatus:
    """Whether the compile cache was used, and why not."""

    status: Literal["hit", "miss", "off"]
    reason: str | None = None


@dataclass
class MemoryUse:
    """`before` and `after` are the peak of live activations around planning, for the largest piece."""

    before: int = 0
    after: int = 0
    pool: int = 0


@dataclass
class Launches:
    """Only a dump counts them. In a report that has `steps`, they are stock's and ours for a whole step.

    Elsewhere stock has not run, and they are one pass through the compiled pieces, as traced and as lowered.
    """

    before: int = 0
    after: int = 0


@dataclass
class Report:
    """Everything that we tell a user about one model's compilation and graphs."""

    device: str
    model: str | None = None
    settings: list[Setting] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    graphs: list[CapturedGraph] = field(default_factory=list)
    cache: CacheStatus = CacheStatus("off", "nothing was compiled")
    memory: MemoryUse = field(default_factory=MemoryUse)
    pieces: int = 0
    distinct_pieces: int = 0
    compile_cpu_seconds: float = 0.0
    launches: Launches = field(default_factory=Launches)
    seconds: dict[str, float] = field(default_factory=dict)
    """Wall time, by what it went on."""
    timings: list[Timing] = field(default_factory=list)
    steps: list[StepComparison] = field(default_factory=list)
    """Whole decode steps, stock's and ours. Only a dump on the null NPU has them."""
    is_stock: bool = False
    caveat: str | None = None
    """What a preview cannot know."""
    segments: int = 0
    """The distinct segments of a rehearsed forward that were compiled at capture."""
    opaque: list[Leftover] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    """One layer of those steps, stock's and then ours."""

    @classmethod
    def of_stock(
        cls, model: str | None, device: str, steps: Mapping[tuple[int, int], DecodeStep]
    ) -> "Report":
        """For vllm-ascend alone, which writes none. `steps` go by their tokens and requests."""
        alone = [compare(*batch, step, step) for batch, step in steps.items()]
        launches = Launches(alone[0].ours.launches, alone[0].ours.launches)
        return cls(device, model, launches=launches, steps=alone, is_stock=True)

    @contextlib.contextmanager
    def timed(self, what: str) -> Iterator[None]:
        """Time that an inner block has taken for itself does not count again."""
        start = time.perf_counter() - sum(self.seconds.values())
        try:
            yield
        finally:
            own = time.perf_counter() - sum(self.seconds.values()) - start
            self.seconds[what] = self.seconds.get(what, 0) + own

    def set(self, setting: Setting) -> None:
        self.settings = [old for old in self.settings if old.name != setting.name] + [setting]

    def count(self, status: str, keys: Callable[[Remark], Iterable[T]]) -> Counter[T]:
        """The model is compiled for each range of batch sizes, so a key counts in its best range only."""
        by_range: dict[str, Counter[T]] = defaultdict(Counter)
        # A generated kernel may later take in what a rule has missed.
        generated = {line for remark in self.remarks for line in remark.lines} if status == "missed" else ()
        for remark in self.remarks:
            if remark.status == status and remark.source not in generated:
                by_range[str(remark.tokens)].update(keys(remark))
        return functools.reduce(operator.or_, by_range.values(), Counter())

    def rules_off(self) -> frozenset[str]:
        """Those that a crash or a wrong result has turned off, everywhere or for one kernel."""
        return frozenset(remark.rule for remark in self.remarks if remark.has_failed)

    def summary(self) -> str:
        def tally(status: str) -> str:
            counts = self.count(status, lambda remark: [] if remark.is_kept else [remark.rule])
            rules = ", ".join(f"{rule} {count}" for rule, count in counts.most_common())
            return f"{status} {counts.total()}" + (f" ({rules})" if rules else "")

        sizes = Counter(graph.mode for graph in self.graphs)
        captured = " and ".join(f"{count} {mode}" for mode, count in sizes.items()) or "0"
        left = sum(each.count for each in self.opaque)
        inside = f"{left} launches stay inside opaque ops; " if left else ""
        why = f" ({self.cache.reason})" if self.cache.reason else ""
        kept = self.count("fused", lambda remark: [remark.rule] * remark.is_kept).total()
        return (
            f"ascend_compile on {self.device}: {tally('fused')}; "
            + (f"kept {kept} of stock's own fused kernels; " if kept else "")
            + f"{tally('missed')}; {inside}captured {captured} sizes; cache {self.cache.status}{why}"
            + self._note_on_stocks_passes()
        )

    def _note_on_stocks_passes(self) -> str:
        fused = self.count("fused", lambda remark: [] if remark.is_kept else [remark.rule])
        shared = [rule for rule in fused if rule in _STOCK_HAS_A_PASS]
        if not (shared and self.device.startswith("Ascend")):
            return ""
        return f". Stock may fuse {' and '.join(shared)} too: `ascend-compile estimate` counts the net gain"

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_atomically(folder / "report.json", text + "\n")

    @classmethod
    def read(cls, path: Path) -> "Report":
        data = read_versioned(path, "report", FORMAT)
        if missing := {"settings", "remarks", "graphs", "cache"} - data.keys():
            raise InputError(f"{path} is not a whole report: it has no {min(missing)}")
        try:
            return as_type(cls, {"device": "an unknown device", **data}, "the report")
        except InputError as error:
            raise InputError(f"{path} is not a whole report: {error}") from error
