"""Judges what a plugin puts in the place of vLLM's own functions: overrides and monkey patches."""

import ast
from typing import Any

from griffe import Class, Function

from ascend_compile.upstream.analysis.modules import node_of
from ascend_compile.upstream.analysis.signatures import Signature
from ascend_compile.upstream.analysis.use import Grade, Use
from ascend_compile.upstream.analysis.world import World, is_vllms


def replacing(world: World, theirs: object, mine: object) -> Use:
    if not isinstance(theirs, Function) or not is_vllms(theirs):
        return Use(getattr(theirs, "path", "something of another library's"))
    base, source = _signature(theirs), world.vllm.source(theirs)
    use = Use(str(base), source=source, logic=_logic(node_of(theirs)))
    # A subclass may take what it likes, and its call of `super().__init__` is judged as any call is.
    if isinstance(mine, Function) and not (
        theirs.name == "__init__" and mine.parent and mine.parent.is_class
    ):
        own = _signature(mine, theirs)
        for problem, is_certain in own.disagreements(base):
            caller = not is_certain and _caller_that_would_fail(world, theirs.name, base, own)
            use.problems[problem] = "breaking" if is_certain or caller else "review"
    return use


def without_base(world: World, name: str) -> Grade:
    """An override of nothing is harmless if something still calls it."""
    is_used = any(True for modules in (world.plugin, world.vllm) for _ in modules.mentioning(rf"\.{name}\b"))
    return "review" if is_used else "breaking"


def unimplemented(world: World, cls: Class) -> dict[str, Grade]:
    classes, found = world.mro(cls), dict[str, Grade]()
    if None in classes or any("abstractmethod" in _labels(member) for member in cls.members.values()):
        return found
    for name in {name for base in classes if is_vllms(base) for name in base.members}:
        member = world.in_classes(classes, name)
        if is_vllms(member) and "abstractmethod" in _labels(member):
            enforced = any(
                "ABC" in ast.unparse(each)
                for c in classes
                for each in (*node_of(c).bases, *node_of(c).keywords)
            )
            found[f"it does not implement the abstract `{member.path}`"] = (
                "breaking" if enforced else "review"
            )
    return found


def _labels(member: Any) -> set[str]:
    return set() if member.is_alias else member.labels


def _signature(function: Function, like: Function | None = None) -> Signature:
    """A plain function that is patched into a class takes its owner, as the method does."""
    model = function if function.parent and function.parent.is_class else like or function
    is_method = bool(model.parent and model.parent.is_class) and "staticmethod" not in model.labels
    return Signature.of(function, is_method)


def _caller_that_would_fail(world: World, name: str, base: Signature, own: Signature) -> bool:
    for path in world.vllm.mentioning(rf"\b{name}\("):
        for node in ast.walk(world.vllm.tree(path)):
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="super")))):
                    pass  # that never reaches a plugin
                case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)) if called == name:
                    if not any(base.misfits(node)) and any(own.misfits(node)):
                        return True
    return False


def _logic(function: Any) -> str:
    body = function.body[ast.get_docstring(function) is not None :]
    return "\n".join(map(ast.unparse, body))
