"""What a name means, with one release of vLLM beside the plugin.

A lookup gives one of griffe's objects, MISSING, or None where the source does not say.
"""

import ast
import builtins
import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from griffe import Class, Module

from ascend_compile.upstream.analysis.modules import Modules, node_of

MISSING: object = "missing"


def is_vllms(found: object) -> bool:
    return bool(getattr(found, "path", "").partition(".")[0] == "vllm")


class World:
    """Resolves dotted names in the plugin and in one release of vLLM."""

    def __init__(self, vllm: Modules, plugin: Modules, earlier: "World | None") -> None:
        self.vllm, self.plugin, self._earlier = vllm, plugin, earlier
        self._resolving: set[str] = set()
        self.homes: dict[str, str | None] = dict(earlier.homes) if earlier else {}
        """Where each missing name went."""
        self.mro = functools.cache(self._mro)
        self._facts = functools.cache(_facts)

    def forget_earlier(self) -> None:
        """Drops the earlier release, so that a long range holds only two in memory."""
        self._earlier = None

    def resolve(self, path: str) -> object:
        first, *rest = path.split(".")
        found = self.module(first) or None
        for i, name in enumerate(rest, 1):
            if isinstance(found, Module) and i < len(rest) and self.module(f"{found.path}.{name}"):
                found = self.module(f"{found.path}.{name}")
            elif found is not MISSING:
                found = self.member(found, name)
        return None if found is MISSING and first != "vllm" else found

    def follow(self, path: str) -> object:
        """As `resolve`, but to the new home of what has moved, so that its later changes are found too."""
        if (found := self.resolve(path)) is not MISSING:
            return found
        found = self.resolve(home) if (home := self.home(path)) else None
        return None if found is MISSING else found

    def module(self, name: str) -> Module | None:
        modules = self.vllm if name.partition(".")[0] == "vllm" else self.plugin
        return modules.load(name) if name in modules else None

    def member(self, owner: object, name: str, for_typing: bool = False) -> Any:
        if isinstance(owner, Class):
            return self.in_classes(self.mro(owner), name)
        if not isinstance(owner, Module) or name in (
            "__file__",
            "__name__",
            "__path__",
            "__dict__",
            "__doc__",
        ):
            return None
        path = f"{owner.path}.{name}"
        if path in self._resolving:
            return self.module(path) or MISSING
        self._resolving.add(path)
        try:
            found = self._in_module(owner, name, for_typing)
        finally:
            self._resolving.remove(path)
        return self.module(path) or MISSING if found is MISSING else found

    def in_classes(self, classes: list[Any], name: str) -> Any:
        known = list(filter(None, classes))
        for cls in known:
            if name in cls.members:
                member = cls.members[name]
                return None if member.is_alias else member
        dynamic = any("__getattr__" in cls.members or name in self._facts(cls).assigned for cls in known)
        return None if dynamic or None in classes or name.startswith("__") else MISSING

    def home(self, path: str) -> str | None:
        if not self._earlier:
            return None
        last = self.homes.get(path) or path
        if self.resolve(last) is MISSING:
            was = self._earlier.resolve(last)
            self.homes[path] = self._new_home(last, was) if is_vllms(was) else None
        return self.homes.get(path)

    def _new_home(self, path: str, was: Any) -> str | None:
        assert self._earlier
        if self.resolve(was.path) is not MISSING:  # only a re-export went
            return str(was.path)
        old, new = self._earlier.vllm, self.vllm
        if isinstance(was, Module):
            names = {name for name, member in was.members.items() if not member.is_alias} - {
                "logger",
                "__all__",
            }
            shared = {
                m: sum(m in new.definers.get(name, ()) for name in names)
                for m in new.paths.keys() - old.paths.keys()
            }
            candidates = [m for m, count in shared.items() if 2 * count > len(names)]
        elif isinstance(was.parent, Module):
            modules = new.definers.get(was.name, set())
            twins = [m for m in modules if _is_twin(was, new.load(m).members.get(was.name))]
            candidates = [
                f"{module}.{was.name}" for module in modules - old.definers.get(was.name, set()) or twins
            ]
        else:
            owner = self.home(was.parent.path)
            candidates = [f"{owner}.{was.name}"] if owner else []
        candidates = [each for each in sorted(candidates) if self.resolve(each) is not MISSING]
        return next(iter(difflib.get_close_matches(path, candidates, 1, 0)), None)

    def _in_module(self, module: Module, name: str, for_typing: bool) -> object:
        is_lazy = "__getattr__" in module.members
        member: Any = module.members.get(name)
        if member is not None and (member.runtime or is_lazy or for_typing):
            if not member.is_alias:
                return member
            if member.target_path == f"{module.path}.{name}":
                return MISSING
            found = self.resolve(member.target_path) if is_vllms(module) else self.follow(member.target_path)
            return None if found is MISSING else found
        for source in self._wildcards(module):
            if (found := self.member(source, name)) is not MISSING:
                return found
        facts = self._facts(module)
        if is_lazy and name in facts.strings and not self.module(f"{module.path}.{name}"):
            return self._lazy(module, name, facts.strings[name])
        return None if member is None and name in facts.assigned else MISSING

    def _wildcards(self, module: Module) -> Iterator[object]:
        for name, member in module.members.items():
            if name.endswith("*"):
                yield self.module(member.target_path.removesuffix(".*"))  # type: ignore[union-attr]

    def _lazy(self, module: Module, name: str, target: str | None) -> object:
        """`target` is what a table of lazy imports has for the name: a module, or `module:name`."""
        if not target or not re.fullmatch(r"[\w.]+(:\w+)?", target):
            return None
        source, _, attribute = target.partition(":")
        found = self.resolve(f"{module.path if source.startswith('.') else ''}{source}.{attribute or name}")
        return None if found is MISSING else found

    def _mro(self, cls: Class) -> list[Any]:
        """The class and its bases, less other libraries'. None stands for a base that cannot be found."""
        chains = []
        for base in node_of(cls).bases:
            first, *rest = ast.unparse(base.value if isinstance(base, ast.Subscript) else base).split(".")
            member = cls.module.members.get(first)
            if member is None:
                chains.append([] if first in dir(builtins) else [None])
                continue
            path = ".".join([member.target_path if member.is_alias else member.path, *rest])  # type: ignore[union-attr]
            found = self.follow(path)
            if isinstance(found, Class) and found is not cls:
                chains.append(self.mro(found))
            else:
                chains.append([None] if self.module(path.partition(".")[0]) else [])
        # Keeping each class's last place gives Python's own order, diamonds included, in all but odd cases.
        flat = [cls, *(each for chain in chains for each in chain)]
        return list(dict.fromkeys(reversed(flat)))[::-1]


def _is_twin(was: object, other: Any) -> bool:
    """Whether a copy that existed before has the same definition."""
    return other is not None and not other.is_alias and ast.dump(node_of(was)) == ast.dump(node_of(other))


class _Facts:
    """What griffe does not record of a module or class."""

    def __init__(self) -> None:
        self.assigned: set[str] = set()
        self.strings: dict[str, str | None] = {}


def _facts(owner: Module | Class) -> _Facts:
    facts, root = _Facts(), node_of(owner)
    for statement in root.body:
        in_scope = not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=name, ctx=ast.Store()) if in_scope:
                    facts.assigned.add(name)
                case ast.Global(names=names) if owner.is_module:
                    facts.assigned.update(names)
                case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()) if (
                    owner.is_class
                ):
                    facts.assigned.add(name)
                case ast.Call(
                    func=ast.Attribute(attr="register_buffer" | "register_parameter"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    facts.assigned.add(name)
                case ast.Dict(keys=keys, values=values):
                    for key, value in zip(keys, values, strict=True):
                        if isinstance(key, ast.Constant) and isinstance(getattr(value, "value", None), str):
                            facts.strings[str(key.value)] = value.value  # type: ignore[attr-defined]
                case ast.Constant(value=str(text)) if text.isidentifier():
                    facts.strings.setdefault(text, None)
    return facts
