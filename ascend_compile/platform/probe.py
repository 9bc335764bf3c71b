"""Lists the names that serving needs of vLLM and the packages beside it, and finds those that are missing.

The list comes from the Protocols in `vllm_types`, and from our own source: what it imports, subclasses and
patches.
"""

import ast
import contextlib
import functools
import importlib.util
import itertools
import pkgutil
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ascend_compile.platform import vllm_types
from ascend_compile.platform.their_source import PACKAGES, TheirSource
from ascend_compile.platform.vllm_types import Feature

_HERE = Path(__file__).parent
_ACLGRAPH = _HERE.parent / "devices/ascend/graph.py"
_FOLDERS = {
    "platform": (),
    "config": (),
    "graphs": (),
    "ascend": (Feature.ASCEND,),
    "host": (Feature.HOST,),
    "dynamo": (Feature.DYNAMO,),
    "first_runner": (),
}
_FILES = {
    "first_runner/wrapper.py": Feature.FIRST_RUNNER,
    "first_runner/fusion.py": Feature.FIRST_FUSION,
    "first_runner/recapture.py": Feature.FIRST_RECAPTURE,
    "graphs/full.py": Feature.SECOND_RUNNER,
    "graphs/breakable.py": Feature.SECOND_RUNNER,
    "graphs/kv_connector.py": Feature.SECOND_RUNNER,
    "graphs/fusion.py": Feature.FUSION,
    "graphs/trial_batch.py": Feature.FUSION,
    "ascend/fences.py": Feature.FUSION,
    "graphs/step_check.py": Feature.CHECK,
    "ascend/task_updates.py": Feature.CHECK,
    "ascend/torchair.py": Feature.TORCHAIR,
}
"""Files whose code runs for one part alone. What they import as they load is still needed by all."""
_NOT_SERVING = ("host/inductor.py", "probe.py", "their_source.py", "vllm_types.py")
_LIVE = ("torch", "torch_npu")
"""Much of these is C, and both are safe to import."""
_TARGET = re.compile(rf"(?:{'|'.join(PACKAGES)})\.[\w.]+:?[\w.]+|(?:{'|'.join(_LIVE)})[\w.]*:[\w.]+")


class Need(NamedTuple):
    """A dotted name, which a server needs if it has all of these parts."""

    name: str
    parts: frozenset[Feature]


def missing(source: TheirSource, parts: Collection[Feature], only: Feature | None = None) -> list[str]:
    """What a server with these parts would lack. With `only`, just what that part adds."""
    wanted = (need for need in needs() if need.parts.issubset(parts) and (not only or only in need.parts))
    return [name for name in dict.fromkeys(need.name for need in wanted) if _lacks(source, name)]


@functools.cache
def needs() -> tuple[Need, ...]:
    """Where our source uses a name that a Protocol gives to one runner, or to nobody, the Protocol holds."""
    listed, narrowing = list(declared()), {Feature.FIRST_RUNNER, Feature.SECOND_RUNNER, Feature.NONE}
    names = {need.name for need in listed if need.parts & narrowing}
    used = (need for path in (*serving_files(), _ACLGRAPH) for need in _used_in(path))
    return *listed, *(need for need in used if need.name not in names)


def serving_files() -> list[Path]:
    paths = (path for path in sorted(_HERE.rglob("*.py")) if path.parent.name in _FOLDERS)
    return [path for path in paths if path.relative_to(_HERE).as_posix() not in _NOT_SERVING]


def declared() -> Iterator[Need]:
    for protocol in filter(lambda value: isinstance(value, type), vars(vllm_types).values()):
        for owner, parts in vars(protocol).get("__theirs__", {}).items():
            for member, marks in members(protocol).items():
                each = ({*parts, mark} for mark in marks) if marks else [parts]
                yield from (Need(f"{owner}.{member}", frozenset(some)) for some in each)


def members(protocol: type) -> dict[str, tuple[Feature, ...]]:
    """A Protocol's members, and the parts that need each. No part means all."""
    types: dict[str, object] = {}
    for base in reversed(protocol.__mro__):
        if base.__module__ == vllm_types.__name__:
            own = {name: x for name, x in vars(base).items() if callable(x) and not name.startswith("__")}
            types |= base.__annotations__ | {name: x.__annotations__["return"] for name, x in own.items()}
    return {name: getattr(hint, "__metadata__", ()) for name, hint in types.items()}


def _lacks(source: TheirSource, name: str) -> bool:
    """A package that is not installed is not in use: Triton is optional, and the host has no vllm-ascend."""
    package = name.partition(".")[0]
    if package not in _LIVE:
        return source.is_installed(package) and not source.has(name)
    with contextlib.suppress(ImportError, AttributeError):
        return bool(importlib.util.find_spec(package)) and pkgutil.resolve_name(name) is None
    return True


def _used_in(path: Path) -> Iterator[Need]:
    tree, to_load = ast.parse(path.read_bytes()), frozenset(_FOLDERS[path.parent.name])
    to_run = to_load.union(filter(None, [_FILES.get(f"{path.parent.name}/{path.name}")]))
    nodes = list(ast.walk(tree))
    optional = {
        line
        for node in nodes
        if isinstance(node, ast.Try) and any("ImportError" in ast.dump(each) for each in node.handlers)
        for line in node.body
    }
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and node not in optional:
            for local, meaning, name in _imports(node):
                imported[local] = meaning
                yield Need(name, to_load if node in tree.body else to_run)
    for name in *_reached(nodes, imported), *_named_in_strings(nodes):
        yield Need(name, to_run)


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """For each import of theirs: our name, what that stands for, and what is imported."""
    for alias in node.names:
        name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        if (package := name.partition(".")[0]) in (*PACKAGES, "torch_npu"):
            is_whole = isinstance(node, ast.Import) and not alias.asname
            yield (package, package, name) if is_whole else (alias.asname or alias.name, name, name)


def _reached(nodes: list[ast.AST], imported: dict[str, str]) -> Iterator[str]:
    """The attributes of what we import, the keywords that we call it with, and what our subclasses assume."""

    def dotted(node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute):
            return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    for node in nodes:
        if isinstance(node, ast.Attribute) and (name := dotted(node)):
            yield name
        elif isinstance(node, ast.Call) and (name := dotted(node.func)) and not name.startswith(_LIVE):
            yield from (f"{name}.{keyword.arg}" for keyword in node.keywords if keyword.arg)
        elif isinstance(node, ast.ClassDef) and node.bases and (name := dotted(node.bases[0])):
            yield from (f"{name}.{member}" for member in _inherited(node))


def _inherited(subclass: ast.ClassDef) -> list[str]:
    """What a subclass reads and never sets, and what it overrides: all methods but its private helpers."""
    methods = {node.name for node in subclass.body if isinstance(node, ast.FunctionDef)}
    read, written, of_base = set[str](), set[str](), set[str]()
    for node in ast.walk(subclass):
        match node:
            case ast.Attribute(ast.Name("self"), name, context):
                (written if isinstance(context, ast.Store) else read).add(name)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                of_base.add(name)
    helpers = {name for name in methods & read if name.startswith("_")}
    return sorted(name for name in (methods | read) - written - helpers | of_base if name[:2] != "__")


def _named_in_strings(nodes: list[ast.AST]) -> Iterator[str]:
    """The targets of patches, and the kernels that the host replaces. An f-string gives all its values."""
    bound: dict[str, ast.expr] = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value):
                bound[name] = value
            case ast.comprehension(ast.Name(name), value):
                bound[name] = value

    def values(node: ast.AST) -> list[str]:
        match node:
            case ast.Constant(str(text)):
                return [text]
            case ast.Name(name) if name in bound:
                return values(bound[name])
            case ast.FormattedValue(value):
                return values(value)
            case ast.Tuple(items):
                return [text for item in items for text in values(item)]
            case ast.JoinedStr(pieces):
                return list(map("".join, itertools.product(*map(values, pieces))))
        return []

    for node in nodes:
        match node:
            case ast.Call(ast.Name("patch"), [target, *_]):
                texts = values(target)
            case ast.Call(ast.Name("register_kernels"), [ast.Dict(keys)]):
                texts = [text for key in keys if key for text in values(key)]
            case _:
                continue
        yield from (text.replace(":", ".") for text in texts if _TARGET.fullmatch(text))
