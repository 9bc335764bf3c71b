"""Decides a plugin's checks of vLLM's version, for one version."""

import ast
import contextlib
import operator
import re
from collections.abc import Iterable
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_DEEPEST = 12


class Conditions:
    """Every value here derives from the version or from a literal. None is a value that is not known."""

    def __init__(self, trees: Iterable[ast.Module], version: Version | None) -> None:
        self._version = version
        self._definitions: dict[str, object] = {}
        """By bare name, across the plugin: its helpers and constants that have to do with versions."""
        for node in (node for tree in trees for node in tree.body):
            match node:
                case ast.FunctionDef(name=name) if re.search("version|vllm", name, re.IGNORECASE):
                    self._definitions[name] = node
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=value)
                ):
                    if value and "version" in ast.unparse(value).lower():
                        self._definitions[name] = value
                case ast.ImportFrom(module="vllm" | "vllm.version", names=names):
                    for each in names:
                        self._definitions[each.asname or each.name] = ast.Attribute(
                            ast.Name("vllm"), each.name
                        )

    def decide(self, test: ast.expr) -> bool | None:
        value = self._value(test, {}, 0)
        return value if isinstance(value, bool) else None

    def _value(self, node: object, local: dict[str, object], depth: int) -> object:
        def value(inner: object) -> Any:
            return self._value(inner, local, depth + 1) if depth < _DEEPEST else None

        match node:
            case ast.Constant(value=str(literal) | int(literal)) if not isinstance(literal, bool):
                return literal
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return None if None in (known := tuple(map(value, items))) else known
            case ast.Attribute(value=owner, attr="__version__" | "__version_tuple__" as name):
                if self._version and ast.unparse(owner) in ("vllm", "vllm.version"):
                    return str(self._version) if name == "__version__" else self._version.release
            case ast.Attribute(
                value=owner, attr="release" | "major" | "minor" | "micro" | "base_version" | "public" as name
            ):
                return getattr(value(owner), name, None)
            case ast.Name(id=name) if name in local:
                return local[name]
            case ast.Name(id=name) | ast.Attribute(attr=name) if isinstance(
                self._definitions.get(name), ast.expr
            ):
                return value(self._definitions[name])
            case ast.Subscript(value=whole, slice=ast.Slice(lower=None, upper=ast.Constant(value=int(stop)))):
                return parts[:stop] if isinstance(parts := value(whole), tuple) else None
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not inner if isinstance(inner := value(operand), bool) else None
            case ast.BoolOp(op=op, values=operands):
                settles, values = isinstance(op, ast.Or), list(map(value, operands))
                if any(each is settles for each in values):
                    return settles
                return not settles if all(isinstance(each, bool) for each in values) else None
            case ast.Compare(left=left, ops=ops, comparators=others):
                values = list(map(value, (left, *others)))
                if None not in values and all(type(op) in _COMPARISONS for op in ops):
                    with contextlib.suppress(TypeError):  # the plugin's own error, when it runs
                        return all(
                            _COMPARISONS[type(op)](a, b)
                            for op, a, b in zip(ops, values, values[1:], strict=False)
                        )
            case ast.Call(func=ast.Attribute(value=text, attr="startswith"), args=[prefix]):
                if isinstance(whole := value(text), str) and (start := value(prefix)):
                    return whole.startswith(start)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args) if len(args) < 3:
                return self._call(name, list(map(value, args)), depth)
        return None

    def _call(self, name: str, args: list[object], depth: int) -> object:
        if isinstance(function := self._definitions.get(name), ast.FunctionDef):
            local = dict(zip((each.arg for each in function.args.args), args, strict=False))
            # A helper may also take the version from a variable that users set. We go by the installed one.
            nodes = sorted((n for n in ast.walk(function) if isinstance(n, ast.stmt)), key=lambda n: n.lineno)
            for node in nodes:
                match node:
                    case ast.Assign(targets=[ast.Name(id=target)], value=assigned):
                        if (known := self._value(assigned, local, depth + 1)) is not None:
                            local[target] = known
                    case ast.Return(value=returned) if not isinstance(returned, ast.Constant):
                        return self._value(returned, local, depth + 1)
            return None
        with contextlib.suppress(InvalidVersion, InvalidSpecifier):
            match name, args:
                case "version", ["vllm"]:
                    return self._version and str(self._version)
                case "Version" | "parse" | "parse_version", [str(text)]:
                    return Version(text)
                case "SpecifierSet", [str(text)]:
                    return SpecifierSet(text, prereleases=True)
        return None
