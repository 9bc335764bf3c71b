"""Seeing through the ways that torch code spells one thing: views, casts, slices and operand order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ascend_compile.fx.nodes import arguments, first_input, is_aten, is_item, is_last, reachable, val
from ascend_compile.fx.sizes import same_shape, same_size, static
from ascend_compile.passes import aliasing

Through = Callable[[Node], bool]
_RESHAPES = ("view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten")
_STRICT_VIEWS = ("view", "_unsafe_view", "view_as", "view_as_complex")
_SAME_VALUES = ("alias", "detach", "contiguous")
_CASTS = ("to", "_to_copy", "type_as")


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(val(node), Tensor)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def width(node: Node) -> int | None:
    return static(val(node).shape[-1]) if val(node).ndim else None


def is_reshape(node: Node) -> bool:
    """The node has its input's elements, in the same order."""
    if is_aten(node, *_RESHAPES, *_SAME_VALUES, "squeeze", "unsqueeze"):
        return bool(val(node).dtype == val(first_input(node)).dtype)
    return is_identity(node)


def is_row_view(node: Node) -> bool:
    """A reshape that keeps the last dimension."""
    if not is_reshape(node):
        return False
    before, after = val(first_input(node)), val(node)
    return bool(before.ndim and after.ndim and same_size(before.shape[-1], after.shape[-1]))


def is_cast(node: Node) -> bool:
    """A conversion between floating-point types on one device."""
    if not is_aten(node, *_CASTS):
        return False
    before, after = val(first_input(node)), val(node)
    return bool(before.device == after.device and before.is_floating_point() and after.is_floating_point())


def is_upcast(node: Node) -> bool:
    """A conversion that loses nothing, or none at all."""
    if not is_cast(node):
        return is_identity(node)
    before, after = val(first_input(node)).dtype, val(node).dtype
    return before == after or (before.itemsize < after.itemsize and after in (torch.float32, torch.float64))


def is_identity(node: Node) -> bool:
    """The node has its input's shape, dtype and values."""
    if is_aten(node, "dropout"):
        return not arguments(node)["train"]
    if is_aten(node, *_CASTS, *_SAME_VALUES, *_RESHAPES, "slice", "expand"):
        before, after = val(first_input(node)), val(node)
        same_kind = before.dtype == after.dtype and before.device == after.device
        return bool(same_kind and same_shape(before.shape, after.shape))
    return False


def widens_past_fp32(inputs: Iterable[Node], steps: Iterable[Node]) -> bool:
    """Whether the steps compute in float64 from narrower inputs, on which our ops would compute in fp32."""

    def floats(nodes: Iterable[Node]) -> set[torch.dtype]:
        return {val(node).dtype for node in nodes if is_tensor(node) and val(node).is_floating_point()}

    return torch.float64 in floats(steps) and floats(inputs) != {torch.float64}


def stride_reader(node: Node, exact_results: bool) -> Node | None:
    """A node that might fail, or give something else, if the strided `node` were contiguous."""

    def inheritors(source: Node) -> Iterator[Node]:
        for user in source.users:
            is_strided = any(isinstance(x, Tensor) and not x.is_contiguous() for x in tree_leaves(val(user)))
            if is_strided or source in aliasing.aliased(user):
                yield user

    for source in sorted(reachable([node], inheritors)):
        for user in source.users:
            # The next piece was traced with these strides, but one that only inherits them is made anew.
            leaves = user.op == "output" and (exact_results or node in aliasing.owners([source]))
            needs_strides = is_aten(user, *_STRICT_VIEWS) or aliasing.reads_raw_memory(user)
            if leaves or needs_strides or source in aliasing.written(user):
                return user
    return None


def skip_views(node: object, through: Through = is_identity) -> Any:
    """The first node on the way back that `through` does not cross."""
    while isinstance(node, Node) and through(node):
        node = first_input(node)
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def operands(node: object, name: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a plain `add` or `mul`, in both orders, or of a `sub` or `div`, in theirs."""
    node = skip_views(node)
    if is_aten(node, name):
        named = arguments(node)
        if named.get("alpha", 1) == 1 and named.get("rounding_mode") is None and "out" not in named:
            yield named["self"], named["other"]
            if name in ("add", "mul"):
                yield named["other"], named["self"]


@dataclass(frozen=True)
class Columns:
    """`source[..., start:stop:step]`."""

    source: Node
    start: int
    stop: int
    step: int = 1


def columns(node: object) -> Columns | None:
    """Read a slice, or a part of a split, along the last dimension."""
    node = skip_views(node)
    if is_aten(node, "slice"):
        named, source = arguments(node), first_input(node)
        bounds = named["start"], named["end"], named["step"]
        fixed = all(bound is None or isinstance(bound, int) for bound in bounds)
        if fixed and is_last(named["dim"], source) and (size := width(source)):
            return Columns(skip_views(source), *slice(*bounds).indices(size))
    elif is_item(node) and is_aten(split := first_input(node), "split", "split_with_sizes", "chunk"):
        source = first_input(split)
        sizes: list[Any] = [static(part.shape[-1]) for part in val(split)[: node.args[1] + 1]]
        if is_last(arguments(split)["dim"], source) and None not in sizes:
            return Columns(skip_views(source), sum(sizes[:-1]), sum(sizes))
    return None


def halves_of(first: object, second: object, interleaved: bool = False) -> Node | None:
    """The tensor whose left and right columns, or even and odd ones, these are."""
    a, b = columns(first), columns(second)
    if a is None or b is None or not (size := width(a.source)) or size % 2:
        return None
    x = a.source
    if interleaved:
        return x if (a, b) == (Columns(x, 0, size, 2), Columns(x, 1, size, 2)) else None
    return x if (a, b) == (Columns(x, 0, size // 2), Columns(x, size // 2, size)) else None
