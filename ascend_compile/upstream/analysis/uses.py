"""Walks a plugin, and notes how each of its uses of vLLM fares in one release."""

import ast
import re
from typing import Any

from griffe import Class, Function, Module

from ascend_compile.upstream.analysis import replacements
from ascend_compile.upstream.analysis.modules import module_name
from ascend_compile.upstream.analysis.signatures import Signature, constructor, leading_arguments
from ascend_compile.upstream.analysis.use import NO_BASE, Grade, Kind, Place, Use
from ascend_compile.upstream.analysis.values import Bound, Instance, Scope, Values
from ascend_compile.upstream.analysis.world import MISSING, World, is_vllms

_DOTTED = re.compile(r"vllm(\.\w+)+(:\w+(\.\w+)*)?")
_GONE = "it is gone"


def find_uses(world: World) -> dict[Place, Use]:
    uses: dict[Place, Use] = {}
    for path, tree in world.plugin.trees.copy().items():
        _Walker(world, path, uses).visit(tree)
    return uses


class _Walker(ast.NodeVisitor):
    """Visits one file of the plugin, and notes each use of vLLM."""

    def __init__(self, world: World, path: str, uses: dict[Place, Use]) -> None:
        self._world, self._values, self._path, self._uses = world, Values(world), path, uses
        self._scope = Scope(world.plugin.load(module_name(path)))
        self._owner: Any = self._scope.module
        """The module or class whose body this is; None inside a function."""
        self._grade: Grade = "breaking"
        self._probed = set(re.findall(rb"hasattr\([^()]*?,\s*['\"](\w+)", world.plugin.files.get(path, b"")))

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._name(node, "import", alias.name)
            self._bind(
                alias.asname or alias.name.partition(".")[0],
                alias.name if alias.asname else alias.name.partition(".")[0],
            )

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        package = self._path.split("/")[: -node.level] if node.level else []
        module = ".".join(filter(None, [*package, node.module]))
        for alias in node.names:
            path = f"{module}.{alias.name}".removesuffix(".*")
            self._name(alias, "import", path)
            self._bind(alias.asname or alias.name, path)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and _DOTTED.fullmatch(node.value):
            self._name(node, "string", node.value.replace(":", "."))

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        grade = self._grade
        if ast.unparse(node.test).endswith("TYPE_CHECKING") and not isinstance(node.test, ast.UnaryOp):
            self._grade = "review"
        self._visit_all(node.body)
        self._grade = grade
        self._visit_all(node.orelse)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_all([*node.decorator_list, *node.bases])
        found = self._owner and self._owner.members.get(node.name)
        outer = self._scope, self._owner
        cls = found if isinstance(found, Class) else None
        self._scope, self._owner = Scope(self._scope.module, dict(self._scope.names), cls), cls
        if cls and any(map(is_vllms, self._world.mro(cls))):
            self._note(
                node, "abstract", node.name, Use(node.name, replacements.unimplemented(self._world, cls))
            )
        self._visit_all(node.body)
        self._scope, self._owner = outer

    def visit_FunctionDef(self, node: Any) -> None:
        self._visit_all([*node.decorator_list, node.args])
        outer = scope, owner = self._scope, self._owner
        if isinstance(owner, Class):
            self._override(node, owner)
        elif owner is None:
            scope.names[node.name] = None
        names = scope.names | self._values.parameters(node, scope, isinstance(owner, Class))
        self._scope, self._owner = Scope(scope.module, names, scope.cls), None
        self._visit_all(node.body)
        self._scope, self._owner = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        scope = self._scope
        self._scope = Scope(
            scope.module, scope.names | self._values.parameters(node, scope, False), scope.cls
        )
        self.visit(node.body)
        self._scope = scope

    def visit_ListComp(self, node: Any) -> None:
        scope = self._scope
        self._scope = Scope(scope.module, dict(scope.names), scope.cls)
        self._visit_all(
            [*node.generators, *(n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))]
        )
        self._scope = scope

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._scope.names[node.id] = None

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        self._visit_all([node.value])
        value = self._values.of(node.value, self._scope)
        if isinstance(node, ast.AnnAssign):
            value = self._values.annotated(node.annotation, self._scope)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self.visit(target)
            if isinstance(target, ast.Name):
                self._scope.names[target.id] = value
            elif isinstance(target, ast.Attribute):
                self._patch(node, self._values.of(target.value, self._scope), target.attr, value)

    visit_AnnAssign = visit_Assign

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.visit(node.value)
        owner, is_read = self._values.of(node.value, self._scope), isinstance(node.ctx, ast.Load)
        if is_read or (
            isinstance(owner, Instance)
            and is_vllms(next(iter(owner.classes), None))
            and ast.unparse(node.value) != "self"
        ):
            self._attribute(node, owner, node.attr, is_read)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name, scope = ast.unparse(node.func), self._scope
        match node.args:
            case [ast.Name(id=narrowed), _] if name == "isinstance":
                scope.names[narrowed] = None
            case [target, ast.Constant(value=str(attribute))] if name == "getattr":
                self._attribute(node, self._values.of(target, scope), attribute, True)
            case [target, ast.Constant(value=str(attribute)), *rest] if name.endswith(
                ("setattr", "patch.object")
            ):
                self._patch(
                    node,
                    self._values.of(target, scope),
                    attribute,
                    self._values.of(next(iter(rest), None), scope),
                )
            case [target] if name in ("replace", "dataclasses.replace"):
                for keyword in filter(lambda each: each.arg, node.keywords):
                    self._attribute(keyword, self._values.of(target, scope), str(keyword.arg), True)
        if signature := self._signature(node.func):
            problems = dict.fromkeys(signature.misfits(node), self._grade)
            binding = signature.positional[: leading_arguments(node)]
            self._note(
                node, "call", name, Use(str(signature), problems, True, frozenset(signature.names), binding)
            )

    def _signature(self, callee: ast.expr) -> Signature | None:
        """The callee's signature, if vLLM has a say in it."""
        value = self._values.of(callee, self._scope)
        if (
            isinstance(callee, ast.Attribute)
            and callee.attr == "__init__"
            and isinstance(owner := self._values.of(callee.value, self._scope), Instance)
        ):
            signature = constructor(owner.classes)
        elif isinstance(value, Class):
            signature = constructor(self._world.mro(value))
            if signature and signature.name == value.path and any(map(is_vllms, self._world.mro(value))):
                return signature  # a dataclass that inherits vLLM's fields
        elif isinstance(value, Bound | Function):
            signature = (
                Signature.of(value.function, True) if isinstance(value, Bound) else Signature.of(value, False)
            )
        else:
            return None
        return signature if signature and signature.name.startswith("vllm.") else None

    def _name(self, node: object, kind: Kind, path: str) -> None:
        if path.partition(".")[0] != "vllm":
            return
        if self._world.resolve(path) is not MISSING:
            self._note(node, kind, path, Use(path))
        else:
            home = self._world.home(path)
            self._note(
                node, kind, path, Use(home, {"it moved" if home else _GONE: self._grade}, kind == "import")
            )

    def _attribute(self, node: object, owner: object, name: str, is_read: bool) -> None:
        owners = (
            owner.classes
            if isinstance(owner, Instance)
            else self._world.mro(owner)
            if isinstance(owner, Class)
            else [owner]
        )
        theirs = [each for each in owners if isinstance(each, Module | Class) and is_vllms(each)]
        if not theirs or name.encode() in self._probed:
            return
        found, path = self._values.member(owner, name), f"{theirs[0].path}.{name}"
        use = Use(path, siblings=frozenset(member for each in theirs for member in each.members))
        if found is MISSING:
            use.form = self._world.home(path) if isinstance(owner, Module) else None
            use.problems = (
                {"it moved" if use.form else _GONE: self._grade}
                if is_read
                else {"it is gone, so setting it does nothing": "review"}
            )
        self._note(node, "attribute", name, use)

    def _override(self, node: ast.FunctionDef, cls: Class) -> None:
        classes = self._world.mro(cls)
        if theirs := [each for each in classes if is_vllms(each)]:
            base = self._world.in_classes([*theirs, *[None] * (None in classes)], node.name)
            if base is MISSING:
                use = Use(None, {NO_BASE: "breaking"})
            else:
                use = replacements.replacing(self._world, base, cls.members.get(node.name))
            use.siblings = frozenset(member for each in theirs for member in each.members)
            self._note(node, "override", node.name, use)

    def _patch(self, node: object, owner: object, name: str, value: object) -> None:
        if not isinstance(owner, Module | Class) or not is_vllms(owner):
            return
        if (target := self._world.member(owner, name)) is MISSING:
            use = Use(
                self._world.home(f"{owner.path}.{name}"),
                {"its target is gone, so the patch does nothing": "breaking"},
            )
        else:
            use = replacements.replacing(
                self._world, target, value.function if isinstance(value, Bound) else value
            )
            use.form = use.form if is_vllms(target) else f"{owner.path}.{name}"
        use.siblings = frozenset(owner.members)
        self._note(node, "patch", name, use)

    def _bind(self, name: str, path: str) -> None:
        self._scope.names[name] = self._values.held_by(self._world.follow(path))

    def _note(self, node: Any, kind: Kind, name: str, use: Use) -> None:
        self._uses[Place(self._path, node.lineno, node.col_offset, kind, name)] = use

    def _visit_all(self, nodes: list[Any]) -> None:
        for node in filter(None, nodes):
            self.visit(node)
