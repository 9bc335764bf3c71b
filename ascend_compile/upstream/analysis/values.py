"""What an expression evaluates to, as far as imports, annotations and plain assignments say."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from griffe import Attribute, Class, Function, Module

from ascend_compile.upstream.analysis.modules import node_of
from ascend_compile.upstream.analysis.world import MISSING, World

_WRAPPERS = ("Annotated", "ClassVar", "Final", "Optional", "SkipValidation")


@dataclass(frozen=True)
class Instance:
    """A value that is known to be an instance of a class."""

    classes: tuple[object, ...]
    """Where its attributes are looked for. For `super()`, these are the later ones only."""


@dataclass(frozen=True)
class Bound:
    """A method that was reached through an instance."""

    function: Function


@dataclass
class Scope:
    """The names that are known at one place in the plugin."""

    module: Module
    names: dict[str, Any] = field(default_factory=dict)
    cls: Class | None = None


class Values:
    """Works out what an expression is, from imports, annotations and assignments."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._typing: set[str] = set()

    def of(self, node: ast.AST | None, scope: Scope) -> Any:
        match node:
            case ast.Name(id=name):
                if name in scope.names:
                    return scope.names[name]
                return self.held_by(self._world.member(scope.module, name, for_typing=True))
            case ast.Attribute(value=value, attr=name):
                owner = self.of(value, scope)
                if (found := self.member(owner, name)) is MISSING and isinstance(owner, Module):
                    found = self._world.follow(f"{owner.path}.{name}")
                return self.held_by(found, owner)
            case ast.Call(func=ast.Name(id="super"), args=args) if scope.cls:
                classes = self._world.mro(scope.cls)
                after = self.of(args[0], scope) if args else scope.cls
                return (
                    Instance(tuple(classes[classes.index(after) + 1 :]))
                    if after and after in classes
                    else None
                )
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                return self._world.follow(name)
            case ast.Call(func=func):
                callee = self.of(func, scope)
                callee = callee.function if isinstance(callee, Bound) else callee
                if isinstance(callee, Function) and isinstance(node_of(callee), ast.FunctionDef):
                    return self.annotated(node_of(callee).returns, Scope(callee.module))
                return self.instance(callee)
        return None

    def member(self, owner: object, name: str) -> object:
        if isinstance(owner, Instance):
            return self._world.in_classes(list(owner.classes), name)
        return self._world.member(owner, name)

    def held_by(self, found: object, owner: object = None) -> object:
        """The value that reading `found` from `owner` gives."""
        if isinstance(found, Function) and found.parent and found.parent.is_class:
            takes_owner = "classmethod" in found.labels or isinstance(owner, Instance)
            return Bound(found) if takes_owner and "staticmethod" not in found.labels else found
        if isinstance(found, Attribute):
            with self._once(found.path) as is_first:
                return self._type_of(found) if is_first else None
        return None if found is MISSING else found

    def annotated(self, node: ast.AST | None, scope: Scope) -> Instance | None:
        match node:
            case ast.Constant(value=str(text)):
                try:
                    return self.annotated(ast.parse(text.strip(), mode="eval").body, scope)
                except SyntaxError:
                    return None  # an annotation may be any text
            case ast.BinOp(left=inner, right=ast.Constant(value=None)):
                return self.annotated(inner, scope)
            case ast.Subscript(value=outer, slice=inner):
                if ast.unparse(outer).rpartition(".")[2] in _WRAPPERS:
                    return self.annotated(inner.elts[0] if isinstance(inner, ast.Tuple) else inner, scope)
                return self.annotated(outer, scope)
        return self.instance(self.of(node, scope))

    def instance(self, cls: object) -> Instance | None:
        return Instance(tuple(self._world.mro(cls))) if isinstance(cls, Class) else None

    def parameters(self, node: Any, scope: Scope, is_method: bool) -> dict[str, object]:
        arguments = [each for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
        names: dict[str, Any] = {each.arg: self.annotated(each.annotation, scope) for each in arguments}
        names |= {each.arg: None for each in (node.args.vararg, node.args.kwarg) if each}
        if is_method and "self" in names:
            names["self"] = self.instance(scope.cls)
        if is_method and "cls" in names:
            names["cls"] = scope.cls
        return names

    def _type_of(self, attribute: Attribute) -> object:
        node, scope = node_of(attribute), Scope(attribute.module)
        if isinstance(node, ast.FunctionDef):  # a property
            return self.annotated(node.returns, scope)
        if isinstance(node, ast.AnnAssign):
            return self.annotated(node.annotation, scope)
        if isinstance(cls := attribute.parent, Class) and isinstance(
            init := cls.members.get("__init__"), Function
        ):
            scope.cls = cls
            scope.names = self.parameters(node_of(init), scope, True)
        return self.of(getattr(node, "value", None), scope)

    @contextlib.contextmanager
    def _once(self, path: str) -> Iterator[bool]:
        """An attribute may be defined by itself, as in `x = wrap(x)`."""
        is_first = path not in self._typing
        self._typing.add(path)
        try:
            yield is_first
        finally:
            if is_first:
                self._typing.remove(path)
