"""Says whether vLLM, or a package beside it, has a name, without importing it.

A plugin loads before much of vLLM is safe to import. Patterns read the source, because parsing it would add
most of a second to the start of every process.
"""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PACKAGES = ("vllm", "vllm_ascend", "triton")
_LONG_STRING = re.compile(r'""".*?"""', re.DOTALL)
_STATEMENT = re.compile(r"\n(?=[A-Za-z_@])")
_DEFINITION = re.compile(r"(?:async def|def|class) (\w+)")
_IMPORT = re.compile(r"^ *from (\.*)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_BINDING = re.compile(r"^ *(?:(?:def|class|import [\w.]+ as|import) (\w+)|(\w+) *[:=])", re.MULTILINE)
_MEMBER = re.compile(r"\n    (?:(?:async )?def (\w+)|(\w+) *[:=])")
_ASSIGNMENT = re.compile(r"\n +((?:[\w.]+, )*(?:self|cls)\.\w+(?:, [\w.]+)*) *(?::|=(?!=))")


@dataclass(frozen=True)
class _Module:
    """The names at a module's top level."""

    definitions: dict[str, str]
    """The text of each function and class."""
    imports: dict[str, str]
    starred: list[str]
    variables: set[str]


class TheirSource:
    """The source of the installed packages, or of their copies in the folder `first`."""

    def __init__(self, first: Path | None = None) -> None:
        self._folders = {name: folder for name in PACKAGES if (folder := _folder(name, first))}
        self._modules: dict[Path, _Module] = {}
        self._members: dict[str, set[str]] = {}

    def is_installed(self, package: str) -> bool:
        return package in self._folders

    def has(self, name: str, seen: Sequence[str] = ()) -> bool:
        """`name` is dotted. It may end in a member of a class, or in a parameter of a function."""
        package, *rest = name.split(".")
        if name in seen or package not in self._folders:
            return False
        path, module, seen = self._folders[package], package, (*seen, name)
        while rest and ((path / rest[0]).is_dir() or (path / f"{rest[0]}.py").exists()):
            path, module, rest = path / rest[0], f"{module}.{rest[0]}", rest[1:]
        if not rest:
            return True
        found, (first, *inner) = self._read(path, module), rest
        if text := found.definitions.get(first):
            return not inner or self._holds(module, text, inner[0], seen)
        if origin := found.imports.get(first):
            is_foreign = origin.partition(".")[0] not in self._folders
            return not inner if is_foreign else self.has(".".join([origin, *inner]), seen)
        return first in found.variables or any(self.has(".".join([m, *rest]), seen) for m in found.starred)

    def _holds(self, module: str, definition: str, name: str, seen: Sequence[str]) -> bool:
        header = re.split(r":(?: *#.*)?\n", definition, maxsplit=1)[0]
        inside = re.sub(r"#.*", "", header).partition("(")[2]
        if not definition.startswith("class"):
            return "**" in inside or name in re.findall(r"\w+", inside)
        if definition not in self._members:
            targets = " ".join(_ASSIGNMENT.findall(definition))
            self._members[definition] = {
                *map("".join, _MEMBER.findall(definition)),
                *re.findall(r"(?:self|cls)\.(\w+)", targets),
            }
        bases = re.findall(r"(?:^|,)\s*(\w+)\b(?![.=])", re.sub(r"\[.*?\]", "", inside))
        return name in self._members[definition] or any(self.has(f"{module}.{b}.{name}", seen) for b in bases)

    def _read(self, path: Path, module: str) -> _Module:
        if path not in self._modules:
            file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            text = file.read_text(encoding="utf-8") if file.exists() else ""
            self._modules[path] = _names_in(text, module if path.is_dir() else module.rpartition(".")[0])
        return self._modules[path]


def _folder(package: str, first: Path | None) -> Path | None:
    if first and (first / package).is_dir():
        return first / package
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _names_in(text: str, package: str) -> _Module:
    definitions, others = {}, []
    for statement in _STATEMENT.split(_LONG_STRING.sub("", text)):
        if match := _DEFINITION.match(statement):
            definitions[match[1]] = statement
        else:
            others.append(statement)
    plain = re.sub(r"#.*", "", "\n".join(others))
    imports, starred = dict[str, str](), list[str]()
    for dots, module, names in _IMPORT.findall(plain):
        origin = importlib.util.resolve_name(dots + module, package)
        starred += [origin] if "*" in names else []
        imports |= {new or old: f"{origin}.{old}" for old, new in re.findall(r"(\w+)(?: as (\w+))?", names)}
    return _Module(definitions, imports, starred, set(map("".join, _BINDING.findall(plain))))
