"""Modules as griffe sees them, each parsed when something first asks for it."""

import ast
import functools
import importlib.util
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from ascend_compile.files import InputError
from ascend_compile.upstream.files import Files

_DEFINITION = re.compile(rb"^(?:(?:class|def|async def) (\w+)|(\w+)(?::| =))", re.MULTILINE)


def parse(path: str, source: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{path} does not parse: {error}") from error


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def node_of(found: Any) -> Any:
    return found.extra["ascend_compile"].get("node")


class _KeepNodes(griffe.Extension):
    """Has griffe keep each object's syntax tree."""

    def on_instance(self, *, node: object, obj: griffe.Object, **_: object) -> None:
        obj.extra["ascend_compile"]["node"] = node


class Modules:
    """One package's modules, parsed when first needed."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.paths = {module_name(path): path for path in sorted(files) if path.endswith(".py")}
        self._folders = {name[: dot.start()] for name in self.paths for dot in re.finditer(r"\.", name)}
        self.trees: dict[str, ast.Module] = {}
        """By path. A tree that is put here beforehand takes the place of the file's own."""
        self._loaded: dict[str, griffe.Module] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.paths or name in self._folders

    def load(self, name: str) -> griffe.Module:
        if name not in self._loaded:
            parent, _, last = name.rpartition(".")
            path = self.paths.get(name, f"{name.replace('.', '/')}/__init__.py")
            visitor = griffe.Visitor(
                last, Path(path), "", griffe.Extensions(_KeepNodes()), self.load(parent) if parent else None
            )
            visitor.visit(self.tree(path))
            self._loaded[name] = visitor.current.module
        return self._loaded[name]

    def tree(self, path: str) -> ast.Module:
        if path not in self.trees:
            self.trees[path] = parse(path, self.files.get(path, b""))
        return self.trees[path]

    def source(self, found: Any) -> str:
        lines = importlib.util.decode_source(self.files[str(found.filepath)]).split("\n")
        return "\n".join(lines[found.lineno - 1 : found.endlineno]) + "\n"

    def mentioning(self, pattern: str) -> Iterator[str]:
        search = re.compile(pattern.encode()).search
        return (path for path in self.paths.values() if search(self.files[path]))

    @functools.cached_property
    def definers(self) -> dict[str, set[str]]:
        """For each top-level name, the modules that seem to define it."""
        found: dict[str, set[str]] = {}
        for name, path in self.paths.items():
            for match in _DEFINITION.finditer(self.files[path]):
                found.setdefault((match[1] or match[2]).decode(), set()).add(name)
        return found
