"""Cuts from a plugin the code that one release of vLLM does not reach."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from packaging.version import Version

from ascend_compile.upstream.analysis.conditions import Conditions
from ascend_compile.upstream.analysis.modules import module_name, parse
from ascend_compile.upstream.files import Files

_CATCH_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def reachable(
    plugin: Files, version: Version | None, can_import: Callable[[str], bool]
) -> dict[str, ast.Module]:
    """A tree for each file. One that only unreached code imports is empty."""
    trees = {path: parse(path, source) for path, source in plugin.items()}
    pruner = _Pruner(Conditions(trees.values(), version), can_import)
    for tree in trees.values():
        pruner.visit(tree)
    cut = pruner.cut
    while cut:
        orphans = set(_mentions(cut)) - set(_mentions(trees.values()))
        cut = []
        for path, tree in trees.items():
            is_orphan = module_name(path).rpartition(".")[2] in orphans and not path.endswith("__init__.py")
            gone = [node for node in tree.body if is_orphan or getattr(node, "name", None) in orphans]
            tree.body, cut = [node for node in tree.body if node not in gone], cut + gone
    return trees


def _mentions(roots: Iterable[ast.AST]) -> Iterator[str]:
    for node in (node for root in roots for node in ast.walk(root)):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                yield name
            case (
                ast.alias(name=dotted) | ast.ImportFrom(module=str(dotted)) | ast.Constant(value=str(dotted))
            ):
                yield from dotted.replace(":", ".").split(".")


class _Pruner(ast.NodeTransformer):
    """Removes the branches that a release of vLLM would not take."""

    def __init__(self, conditions: Conditions, can_import: Callable[[str], bool]) -> None:
        self._conditions, self._can_import = conditions, can_import
        self.cut: list[ast.AST] = []

    def generic_visit(self, node: Any) -> Any:
        super().generic_visit(node)
        if isinstance(body := getattr(node, "body", None), list):
            end = next(
                (i for i, each in enumerate(body, 1) if isinstance(each, ast.Return | ast.Raise)), len(body)
            )
            node.body, self.cut = body[:end], self.cut + body[end:]
        return node

    def visit_If(self, node: ast.If) -> object:
        if (taken := self._conditions.decide(node.test)) is None:
            return self.generic_visit(node)
        self.cut += node.orelse if taken else node.body
        return self._block(node.body if taken else node.orelse, node)

    def visit_IfExp(self, node: ast.IfExp) -> object:
        if (taken := self._conditions.decide(node.test)) is None:
            return self.generic_visit(node)
        self.cut.append(node.orelse if taken else node.body)
        return self.visit(node.body if taken else node.orelse)

    def visit_Try(self, node: ast.Try) -> object:
        handler = next(
            (each for each in node.handlers if not each.type or _CATCH_IMPORTS & set(_mentions([each.type]))),
            None,
        )
        imports = [list(_imported(statement)) for statement in node.body]
        if not handler or not any(imports) or any(isinstance(each, ast.Raise) for each in handler.body):
            return self.generic_visit(node)
        if (failing := self._first_failing(imports)) is not None:
            self.cut += node.body[failing:] + node.orelse
            return self._block(node.body[:failing] + handler.body + node.finalbody, node)
        if all(imports):  # nothing else in it can fail
            self.cut += handler.body
            return self._block(node.body + node.orelse + node.finalbody, node)
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> object:
        names = set(_mentions(item.context_expr for item in node.items))
        if "suppress" in names and names & _CATCH_IMPORTS:
            node.body = node.body[: self._first_failing([list(_imported(each)) for each in node.body])]
        return self.generic_visit(node)

    def _first_failing(self, imports: list[list[str]]) -> int | None:
        return next((i for i, paths in enumerate(imports) if not all(map(self._can_import, paths))), None)

    def _block(self, statements: list[ast.stmt], place: ast.stmt) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body or [ast.copy_location(ast.Pass(), place)]


def _imported(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom) and not getattr(statement, "level", 0):
        prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
        paths = ((prefix + each.name).removesuffix(".*") for each in statement.names)
        yield from (path for path in paths if path.partition(".")[0] == "vllm")
