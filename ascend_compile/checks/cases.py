"""What the self-check tries of each kernel that a graph uses. It is data, stored with the compilation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ascend_compile.codegen.rewrite import Generated
from ascend_compile.files import Json
from ascend_compile.fx import codec, sizes
from ascend_compile.fx.fragment import Fragment
from ascend_compile.ops import Args, Layout
from ascend_compile.passes.lower import Lowered

# A kernel's tiling changes with the batch: one row, two, rows that divide evenly among nothing, and the most.
_FEW_TOKENS, ODD_TOKENS = (1, 2), 13
MOST_TIMED_TOKENS = 512


@dataclass(frozen=True)
class Case:
    """One batch size. Its graphs are encoded, and take the tensors among `layouts`, in order."""

    tokens: int | None
    layouts: Args
    original: list[Any]
    replacement: list[object] | None
    """Set where the two are to be timed."""


class GeneratedFacts(NamedTuple):
    """What it takes to try a generated kernel, which no device lists."""

    tolerance: float
    lookups: Sequence[tuple[str, str]]
    slots: Sequence[tuple[str, str]]
    """Each argument that holds indices, with the table or the cache that it indexes."""


@dataclass(frozen=True)
class KernelCheck:
    """A kernel in use, at the model's shapes and strides, with the nodes that it replaced."""

    rule: str
    kernel: str
    cases: list[Case]
    """The first is small, and is tried at every start."""
    repeats: dict[str, str]
    weights: list[str]
    """The arguments whose own arithmetic is hoisted, and so takes no time in a layer."""
    generated: GeneratedFacts | None = None

    @property
    def batches(self) -> list[int]:
        return [case.tokens or 0 for case in self.cases]

    @property
    def is_collective(self) -> bool:
        return "group" in self.cases[0].layouts

    def to_json(self) -> Json:
        cases = [{**vars(case), "layouts": _each(codec.encode_value, case.layouts)} for case in self.cases]
        return {**vars(self), "cases": cases}

    @classmethod
    def from_json(cls, data: Json) -> "KernelCheck":
        cases = [
            Case(**{**case, "layouts": _each(codec.decode_value, case["layouts"])}) for case in data["cases"]
        ]
        generated = data["generated"] and GeneratedFacts(*data["generated"])
        return cls(**{**data, "cases": cases, "generated": generated})


def kernel_checks(
    uses: Sequence[Lowered], tokens: tuple[int, int] | None, is_timed: bool
) -> list[KernelCheck]:
    """One check for each kernel and shape.

    Without a range of `tokens`, only the traced sizes are known to fit.
    """
    checks = {}
    for use in uses:
        if (key := (use.kernel.name, repr(_layouts(use, tokens and tokens[1])))) not in checks:
            counts = (
                _token_counts(tokens, 1 if use.args.get("padded") else use.args.get("ranks", 1))
                if tokens
                else {None: True}
            )
            cases = [case_of(use, count, timed and is_timed) for count, timed in counts.items()]
            checks[key] = KernelCheck(use.rule, use.kernel.name, cases, use.repeats, sorted(use.weights))
    return list(checks.values())


def _token_counts(tokens: tuple[int, int], ranks: int) -> dict[Any, bool]:
    """Each batch size to try, and whether to time it too. A collective's rows must divide among its ranks."""
    least, most = tokens
    timed = ODD_TOKENS * ranks, MOST_TIMED_TOKENS
    counts: dict[int, bool] = {}
    for wanted in *timed, *(few * ranks for few in _FEW_TOKENS), most:
        count = min(max(wanted, least), most)
        counts.setdefault(max(count - count % ranks, ranks), wanted in timed)
    return counts


def case_of(use: Lowered | Generated, tokens: int | None, is_timed: bool) -> Case:
    def encode(fragment: Fragment) -> list[object]:
        return codec.encode(GraphModule({}, fragment.specialised(tokens)))

    return Case(
        tokens, _layouts(use, tokens), encode(use.original), encode(use.replacement) if is_timed else None
    )


def _layouts(use: Lowered | Generated, tokens: int | None) -> Args:
    def layout(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        shape, stride = ([sizes.evaluate(n, tokens) for n in part] for part in (value.shape, value.stride()))
        return Layout(shape, value.dtype, stride)

    return _each(layout, use.args)


def _each(convert: Any, args: Args) -> Args:
    return {name: convert(value) for name, value in args.items()}
