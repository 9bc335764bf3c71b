"""Every rule that this process has, in the order that they run: ours, and those of installed extensions."""

import functools
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ascend_compile.cache import source_digest
from ascend_compile.files import InputError
from ascend_compile.ops import Op, declared_in
from ascend_compile.ops.kernel import Kernel
from ascend_compile.passes.fuse import matmuls as fuse_matmuls
from ascend_compile.passes.fuse import rows as fusions
from ascend_compile.passes.lift import activations as lift_activations
from ascend_compile.passes.lift import matmuls as lift_matmuls
from ascend_compile.passes.lift import norms as lift_norms
from ascend_compile.passes.lift import rope as lift_rope
from ascend_compile.passes.rule import OPT_IN, Rule
from ascend_compile.vendor.limits import CHIPS

ENTRY_POINTS = "ascend_compile.rules"
_OURS = lift_norms, lift_rope, lift_activations, lift_matmuls, fusions, fuse_matmuls


class ExtensionError(InputError):
    """An installed extension cannot be used. The message names it."""


@dataclass(frozen=True)
class Catalogue:
    """The rules, and the kernels that extensions add to the devices' own."""

    rules: Sequence[Rule]
    kernels: Sequence[Kernel]
    sources: dict[str, str]
    """A digest of each extension's code, for the cache key."""

    @property
    def levels(self) -> dict[str, int]:
        """Each name that `disable` takes, and the level that turns it on. Some are whole-graph passes."""
        return {
            "dead_code": 1,
            "noops": 1,
            "forward_copies": 1,
            "dead_fills": 1,
            "repeated_work": 1,
            **{rule.name: rule.level for rule in self.rules},
            "fold_weights": 1,
            "generate": 3,
            "routed_rows": 3,
            "cat_in_place": 1,
            "plan_memory": 3,
            "merge_collectives": 3,
            "overlap": 3,
            "prefetch": 3,
            "prompt_graphs": 3,
        }


@functools.cache  # what is installed does not change while a process runs
def catalogue() -> Catalogue:
    return load(importlib.metadata.entry_points(group=ENTRY_POINTS))


def load(entry_points: Iterable[importlib.metadata.EntryPoint]) -> Catalogue:
    found = Catalogue(declared_in(_OURS, Rule), [], {})
    for entry in sorted(entry_points, key=lambda entry: entry.name):  # every rank must get one order
        try:
            found = _with_extension(found, entry.name, entry.load())
        except Exception as error:
            cause = error if isinstance(error, ExtensionError) else repr(error)
            package = entry.dist.name if entry.dist else entry.module
            raise ExtensionError(
                f"the extension {entry.name} ({entry.value}) is broken: {cause}. Mend it, or uninstall "
                f"{package}"
            ) from error
    return found


def _with_extension(known: Catalogue, name: str, module: ModuleType) -> Catalogue:
    _expect(isinstance(module, ModuleType), "its entry point must name a module")
    rules, kernels = list(known.rules), declared_in([module], Kernel)
    _expect(kernels or declared_in([module], Rule), "its module declares no rule and no kernel")
    for rule in declared_in([module], Rule):
        names = [each.name for each in rules]
        _check_rule(rule, known)
        _expect(
            rule.after in (None, *names), f"rule {rule.name} follows {rule.after}, which is no earlier rule"
        )
        before = rule.after or (rule.name if rule.name in names else names[-1])
        rules.insert(len(names) - names[::-1].index(before), rule)
    for kernel in kernels:
        _check_kernel(kernel)
    kernels = [*known.kernels, *kernels]
    _expect(len({(each.device, each.name) for each in kernels}) == len(kernels), "two kernels have one name")
    code = Path(inspect.getfile(sys.modules[module.__name__.partition(".")[0]]))
    digest = source_digest(code.parent if code.stem == "__init__" else code)
    return Catalogue(rules, kernels, {**known.sources, f"the code of extension {name}": digest})


def _check_rule(rule: Rule, known: Catalogue) -> None:
    _expect(re.fullmatch(r"\w+", rule.name), f"the rule name {rule.name!r} must be one word")
    _expect(rule.name not in known.levels, f"a rule named {rule.name} exists already")
    _expect(rule.level in range(1, OPT_IN + 1), f"rule {rule.name} must have a level from 1 to {OPT_IN}")
    is_valid = all(isinstance(root, Op) or re.fullmatch(r"\w+::\w+", str(root)) for root in rule.roots)
    _expect(rule.roots and is_valid, f"rule {rule.name} must start from ops, or from names such as aten::mul")


def _check_kernel(kernel: Kernel) -> None:
    _expect(isinstance(kernel.op, Op) and kernel.op.examples, f"{kernel.name} needs an @op with an example")
    _expect(kernel.device in ("ascend", "host"), f"the device of {kernel.name} must be ascend or host")
    _expect(set(kernel.chips) <= set(CHIPS), f"the chips of {kernel.name} must be among {', '.join(CHIPS)}")
    try:
        inspect.signature(kernel.run).bind(**kernel.op.examples[0])
    except TypeError as error:
        raise ExtensionError(f"{kernel.name} must take the arguments of {kernel.op}: {error}") from error


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ExtensionError(problem)
