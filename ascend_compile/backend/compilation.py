"""The result of compiling one graph. It is data: the cache stores it, and another process can run it."""

from dataclasses import asdict, dataclass, field

from torch.fx import GraphModule

from ascend_compile.checks.cases import KernelCheck
from ascend_compile.files import Json
from ascend_compile.fx import codec
from ascend_compile.passes.folds import Hoisted, Stage
from ascend_compile.report import Leftover, Refusal, Remark
from ascend_compile.viewer.history import History


@dataclass(frozen=True)
class Compilation:
    """One compiled graph, with what the report, the self-check and a replay need to know of it."""

    module: GraphModule
    """Takes the graph's inputs, a packed copy of each that `packed` lists, and the hoisted values."""
    packed: list[int] = field(default_factory=list)
    hoisted: list[Hoisted] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    checks: list[KernelCheck] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    """The inputs that it may write to."""
    uncapturable: Refusal | None = None
    """Why a replay would not be the same as a call."""
    peak_bytes: tuple[int, int] = (0, 0)
    """Before and after memory planning."""
    unchanged: bool = False
    """Whether `module` is Dynamo's own graph."""
    history: History | None = None
    collectives: list[str] = field(default_factory=list)
    """Its kernels that hold a collective, in order. Every rank must launch the same."""
    leftovers: list[Leftover] = field(default_factory=list)
    """For a segment, each launch that stays inside an opaque op."""

    @classmethod
    def leaving_unchanged(cls, dynamo: GraphModule, refusal: Refusal) -> "Compilation":
        return cls(dynamo, remarks=[Remark.miss("compile", refusal)], unchanged=True)

    def to_json(self) -> Json:
        return {
            **vars(self),
            "module": codec.encode(self.module),
            "remarks": [asdict(remark) for remark in self.remarks],
            "leftovers": [asdict(each) for each in self.leftovers],
            "checks": [check.to_json() for check in self.checks],
            "history": self.history and self.history.to_json(),
        }

    @classmethod
    def from_json(cls, data: Json) -> "Compilation":
        decoded = {
            "module": codec.decode(data["module"]),
            "hoisted": [
                Hoisted(source, tuple(Stage(*each) for each in stages), tuple(shape))
                for source, stages, shape in data["hoisted"]
            ],
            "remarks": [Remark(**remark) for remark in data["remarks"]],
            "leftovers": [Leftover(**each) for each in data["leftovers"]],
            "uncapturable": data["uncapturable"] and Refusal(*data["uncapturable"]),
            "checks": [KernelCheck(**check) for check in data["checks"]],
            "history": data["history"] and History.from_json(data["history"]),
        }
        return cls(**{**data, **decoded})
