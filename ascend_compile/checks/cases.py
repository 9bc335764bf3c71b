"""What the self-check tries of each kernel that a graph uses. It is data, stored with the compilation."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ascend_compile.cache import digest
from ascend_compile.checks.speeds import Tokens, bands_of
from ascend_compile.codegen.program import parse
from ascend_compile.codegen.rewrite import RULE, Generated
from ascend_compile.files import Json
from ascend_compile.fx import codec, sizes
from ascend_compile.fx.fragment import Fragment
from ascend_compile.ops import Args, Layout
from ascend_compile.passes.lower import Lowered

_ODD_TOKENS = 13
"""Rows that divide evenly among nothing."""
_TIMED_TOKENS = 1, _ODD_TOKENS, 512


@dataclass(frozen=True)
class KernelCheck:
    """A kernel in use, at the model's shapes and strides, with the nodes that it replaced.

    Its graphs are encoded. Each takes the number of tokens, and the two that compute then take the tensors.
    """

    rule: str
    kernel: str
    tokens: Sequence[int] | None
    """The least and the most. Without them, only the traced sizes are known to fit."""
    args: Args
    """Encoded, with its dtype in place of each tensor."""
    shapes: list[Any]
    """Gives each tensor's sizes and strides, by its name."""
    original: list[Any]
    replacement: list[Any]
    repeats: dict[str, str]
    weights: list[str]
    """The arguments whose own arithmetic is hoisted, and so takes no time in a layer."""
    program: str | None = None
    operands: Sequence[str] = ()
    """A generated kernel's row program, and the argument that each of its operands comes from."""

    @property
    def is_collective(self) -> bool:
        return "group" in self.args

    @functools.cached_property
    def identity(self) -> str:
        """A generated kernel's name fixes its shapes."""
        return self.kernel if self.program else digest([self.kernel, self.args, self.shapes, self.repeats])

    def layouts(self, tokens: int | None) -> Args:
        args = {name: codec.decode_value(value) for name, value in self.args.items()}
        return args | {
            name: Layout(shape, args[name], stride) for name, shape, stride in self._shapes(tokens)
        }

    def batches(self, captured: Collection[int] = ()) -> list[int | None]:
        """The sizes to try: a small one first, each that is captured, and the largest."""
        if not self.tokens:
            return [None]
        within = (n for n in sorted(captured) if self.tokens[0] <= n <= self.tokens[1])
        few = (n * self._ranks for n in (_ODD_TOKENS, 1, 2))
        return [*dict.fromkeys(self._nearest(n, *self.tokens) for n in (*few, *within, self.tokens[1]))]

    def batches_of_each_binary(self) -> list[int | None]:
        """Those to try at every start. Each binary must be loaded before a capture launches it."""
        has_two = self.program and parse(self.program).takes_tiles
        return [*dict.fromkeys([self.batches()[0], *([self.timed_batches()[-1]] if has_two else [])])]

    def timed_batches(self) -> list[int | None]:
        """One in each band."""
        if not self.tokens:
            return [None]
        least, most = self.tokens
        wanted = {band: n for n in _TIMED_TOKENS for band in bands_of((n, n))}
        return [*dict.fromkeys(self._nearest(wanted[band], least, most) for band in bands_of((least, most)))]

    def to_json(self) -> Json:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @functools.cached_property
    def _shapes(self) -> GraphModule:
        return codec.decode(self.shapes)

    @property
    def _ranks(self) -> int:
        return 1 if self.args.get("padded") else int(self.args.get("ranks", 1))

    def _nearest(self, count: int, least: int, most: int) -> int:
        """A collective's rows must divide among its ranks."""
        count = min(max(count, least), most)
        return max(count - count % self._ranks, self._ranks)


def kernel_checks(uses: Sequence[Lowered | Generated], tokens: Tokens | None) -> list[KernelCheck]:
    """One check for each kernel and shape."""
    distinct = {(_name(use), _signature(use)): use for use in reversed(uses)}
    return [_check_of(use, tokens) for use in reversed(distinct.values())]


def _name(use: Lowered | Generated) -> str:
    return use.kernel.name if isinstance(use, Lowered) else use.name


def _signature(use: Lowered | Generated) -> str:
    args = use.args.values() if isinstance(use, Lowered) else ()
    return repr([(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in args])


def _check_of(use: Lowered | Generated, tokens: Tokens | None) -> KernelCheck:
    def encode(fragment: Fragment) -> list[object]:
        graph = fragment.copy()
        sizes.take_tokens(graph, keeps_hints=not tokens)
        return codec.encode(GraphModule({}, graph))

    tensors, shapes = {name: x for name, x in use.args.items() if isinstance(x, torch.Tensor)}, Graph()
    shapes.output([[name, list(x.shape), list(x.stride())] for name, x in tensors.items()])
    args = {name: codec.encode_value(x.dtype if name in tensors else x) for name, x in use.args.items()}
    of_shapes, original, replacement = map(encode, (Fragment(shapes), use.original, use.replacement))
    check = KernelCheck(
        RULE, _name(use), tokens and list(tokens), args, of_shapes, original, replacement, {}, []
    )
    if isinstance(use, Generated):
        return replace(check, program=use.program.text, operands=list(use.operands))
    return replace(check, rule=use.rule, repeats=use.repeats, weights=sorted(use.weights))
