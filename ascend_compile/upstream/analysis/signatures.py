"""Whether a call fits a signature, and whether one function can stand in for another."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from griffe import Class, Function, ParameterKind

from ascend_compile.upstream.analysis.modules import node_of


@dataclass(frozen=True)
class Signature:
    """The parameters of a function, as a call must fit them."""

    name: str
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    optional: frozenset[str]
    any_positional: bool = False
    any_keyword: bool = False

    @classmethod
    def of(cls, function: Function, is_bound: bool) -> "Signature":
        def named(*kinds: ParameterKind) -> tuple[str, ...]:
            return tuple(each.name for each in function.parameters if each.kind in kinds)

        return cls(
            function.path,
            named(ParameterKind.positional_only, ParameterKind.positional_or_keyword)[is_bound:],
            named(ParameterKind.keyword_only),
            frozenset(each.name for each in function.parameters if each.default is not None),
            bool(named(ParameterKind.var_positional)),
            bool(named(ParameterKind.var_keyword)),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.positional + self.keyword_only

    def __str__(self) -> str:
        def shown(names: Sequence[str]) -> list[str]:
            return [name + "=..." * (name in self.optional) for name in names]

        star = ["*args"] if self.any_positional else ["*"] if self.keyword_only else []
        parts = [*shown(self.positional), *star, *shown(self.keyword_only), *["**kwargs"] * self.any_keyword]
        return f"{self.name}({', '.join(parts)})"

    def misfits(self, call: ast.Call) -> Iterator[str]:
        count, keywords = leading_arguments(call), [each.arg for each in call.keywords]
        if count > len(self.positional) and not self.any_positional:
            yield "the call passes too many positional arguments"
        for name in filter(None, keywords):
            if name in self.positional[:count]:
                yield f"the call passes `{name}` twice"
            elif name not in self.names and not self.any_keyword:
                yield f"it does not take `{name}`"
        open_ended = self.positional if count < len(call.args) else ()
        for name in self.names if None not in keywords else ():
            if name not in (*self.positional[:count], *open_ended, *keywords, *self.optional):
                yield f"it needs `{name}`"

    def disagreements(self, base: "Signature") -> Iterator[tuple[str, bool]]:
        """How this differs from `base`, which it replaces, and whether every call would notice."""
        for mine, theirs in zip(self.positional, base.positional, strict=False):
            if mine != theirs and mine.lstrip("_") not in ("", "self", "cls"):
                yield f"`{mine}` is in the place of `{theirs}`", True
                return  # the rest follows from it
        for name in base.names:
            taken = self.any_keyword or (self.any_positional and name in base.positional)
            if name not in self.names and name not in base.positional[: len(self.positional)] and not taken:
                yield f"the plugin's does not take `{name}`", name not in base.optional
        for name in self.names if not (base.any_keyword or base.any_positional) else ():
            if name not in (*base.names, *self.optional, *self.positional[: len(base.positional)]):
                yield f"the plugin's needs `{name}`, which vLLM no longer passes", True


def leading_arguments(call: ast.Call) -> int:
    return next((i for i, each in enumerate(call.args) if isinstance(each, ast.Starred)), len(call.args))


def constructor(classes: Sequence[Any]) -> Signature | None:
    """The signature of a class with these in its MRO, or None where it is another library's."""
    for i, cls in enumerate(classes):
        if cls is None or "__new__" in cls.members:
            return None
        if isinstance(init := cls.members.get("__init__"), Function):
            return Signature.of(init, True)
        if _is_record(classes[i:]):
            return None if None in classes else _from_fields(classes[i:])
    return None


def _is_record(classes: Sequence[object]) -> bool:
    node = node_of(classes[0])
    marks = {ast.unparse(getattr(each, "func", each)).rpartition(".")[2] for each in node.decorator_list}
    bases = {ast.unparse(base).rpartition(".")[2] for cls in classes if cls for base in node_of(cls).bases}
    return bool(marks & {"dataclass", "config"} or bases & {"NamedTuple", "Struct"})


def _from_fields(classes: Sequence[Class]) -> Signature:
    is_optional, keyword_only = {}, set()
    for i in reversed(range(len(classes))):
        node = node_of(classes[i])
        by_name = "kw_only=True" in "".join(map(ast.unparse, (*node.decorator_list, *node.keywords)))
        for item in node.body if _is_record(classes[i:]) else ():
            if not isinstance(item, ast.AnnAssign) or "ClassVar" in (kind := ast.unparse(item.annotation)):
                continue
            name = ast.unparse(item.target)
            value: Any = item.value
            is_field = re.search(r"\b[fF]ield$", ast.unparse(getattr(value, "func", ast.Pass())))
            settings = {each.arg: ast.unparse(each.value) for each in (value.keywords if is_field else ())}
            if kind.endswith("KW_ONLY"):
                by_name = True
            elif settings.get("init") != "False":
                has_default = {"default", "default_factory"} & settings.keys()
                is_optional[name] = bool(has_default or value.args if is_field else value)
                keyword_only |= {name} if by_name or settings.get("kw_only") == "True" else set()
    return Signature(
        classes[0].path,
        tuple(name for name in is_optional if name not in keyword_only),
        tuple(name for name in is_optional if name in keyword_only),
        frozenset(filter(is_optional.get, is_optional)),
    )
