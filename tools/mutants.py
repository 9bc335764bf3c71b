"""Makes small wrong changes to Python source: to an index, a bound, a constant, a cast or a mask."""

import ast
import copy
import random
from collections.abc import Collection, Iterator
from typing import NamedTuple

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
}
_COMPARISONS: dict[type, type] = {ast.GtE: ast.Gt, ast.Lt: ast.LtE, ast.Eq: ast.GtE}
_NAMES = {
    "maximum": "minimum",
    "minimum": "maximum",
    "sum": "max",
    "mean": "sum",
    "round": "floor",
    "float32": "float16",
    "float": "half",
    "int64": "int8",
    "int32": "int16",
    "sigmoid": "exp",
    "silu": "gelu",
}
_INDICES = ("token", "first", "one", "slot", "position", "positions", "start", "head", "tile")
_WRAP_AT = 8, 32, 128, 1024


class Mutant(NamedTuple):
    source: str
    change: str


def mutants(source: str, functions: Collection[str], count: int, seed: str) -> list[Mutant]:
    """Each has one change, in the body of one of these functions."""
    tree, rng = ast.parse(source), random.Random(seed)
    changes = [(i, new) for i, node in enumerate(_nodes(tree, functions)) for new in _changed(node, rng)]
    found = []
    for i, new in rng.sample(changes, min(count, len(changes))):
        old = [*_nodes(mutated := copy.deepcopy(tree), functions)][i]
        before, after = (ast.unparse(each).partition("\n")[0] for each in (old, new))
        change = f"line {getattr(old, 'lineno', 0)}: {before} -> {after}"
        old.__class__, old.__dict__ = type(new), vars(new)
        found.append(Mutant(ast.unparse(ast.fix_missing_locations(mutated)), change))
    return found


def _nodes(tree: ast.Module, functions: Collection[str]) -> Iterator[ast.AST]:
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.name in functions:
            for statement in function.body:
                yield from () if isinstance(statement, ast.Assert) else ast.walk(statement)


def _changed(node: ast.AST, rng: random.Random) -> Iterator[ast.AST]:
    def parsed(text: str) -> ast.AST:
        return ast.parse(text, mode="eval").body

    match node:
        case ast.Constant(value=float(number)):
            yield from (ast.Constant(number * factor) for factor in (0, 1.05, 10))
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            yield parsed(str(number + rng.choice([-1, 1])))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            yield from (ast.BinOp(left, _OPERATORS[type(op)](), right), left)
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            yield ast.Compare(left, [_COMPARISONS[type(op)]()], [right])
            yield ast.Compare(left, [op], [left])
        case ast.Attribute(value, name) if name in _NAMES:
            yield ast.Attribute(value, _NAMES[name], ast.Load())
        case ast.Name(name, ast.Load()) if name in _INDICES:
            yield parsed(f"{name} % {rng.choice(_WRAP_AT)}")
        case ast.Name("tokens" | "epsilon" as name, ast.Load()):
            yield parsed("tokens - 1" if name == "tokens" else "1000 * epsilon")
