"""Reads the `vllm serve` commands from a tutorial's Markdown. It runs none of the page's shell code."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

_BLOCK = re.compile(r"^( *)```(?:bash|shell|sh)? *\n(.*?)^ *```|^ *```\w+ *\n.*?^ *```", re.M | re.S)
_TITLE = re.compile(r'^ *(?:#{2,6} |=== ").*', re.M)
_CHIPS = {"950": r"950|\bA5\b", "310P": r"310|300I|200I", "A3": r"\bA3\b", "A2": r"\bA2\b"}
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)")
_REQUIRED = re.compile(r":\?[^}]*\}")
_LEFT_OPEN = re.compile(r"\$\(\(.*?\)\)|<(?:\w*(?:PORT|IP|RANK)|\d)\w*>")
_ARRAY = re.compile(r'"?\$\{\w+\[@\]\}"?')
_PRINTED = re.compile(r"""^ *(\w+)="?\$\(\s*printf(?:\s|\\)*'([^']*)'""", re.M)
_ASSIGNMENT = re.compile(
    r"""^ *(export +)?(\w+)=(?:\$\(\s*cat <<-? ?'?(\w+)'?\n(.*?)\n *\3"""
    r"""|((?:'[^']*'|"(?:\\.|[^"\\])*"|\S)*))""",
    re.M | re.S,
)
_LAUNCHER = re.compile(r"launch_online_dp\.py(?:\s|\\)+--[^`]*?tp-size \d[^`]*")
_ANY_NUMBER = "1"
"""Stands for a port, an address or a rank that the page leaves to its reader."""


@dataclass(frozen=True)
class Line:
    """One command, with its variables filled in."""

    number: int
    chip: str | None
    model: str
    flags: tuple[str, ...]
    exported: dict[str, str]


def lines_of(page: str) -> Iterator[Line]:
    prose = _BLOCK.sub(lambda block: re.sub(r"[^\n]", " ", block[0]), page)
    for block in _BLOCK.finditer(page):
        script = _LEFT_OPEN.sub(_ANY_NUMBER, _REQUIRED.sub("}", textwrap.dedent(block[2] or "")))
        for start in re.finditer(r"^ *(?:exec |nohup )?vllm serve ", script, re.M):
            values = _launcher_arguments(page[block.end() :], script) | _connectors_sizes(script)
            exported = _assign(script[: start.start()], values)
            model, *flags = _words(script[start.end() :], values)
            number = page.count("\n", 0, block.start(2)) + script.count("\n", 0, start.start()) + 1
            yield Line(number, _chip(prose[: block.start()]), model, tuple(flags), exported)


def _launcher_arguments(text: str, script: str) -> dict[str, str]:
    """The tutorials' launcher gives a script its data-parallel size as $3, and its tensor-parallel as $7."""
    if not (launchers := _LAUNCHER.findall(text)[:2]):
        return {}
    found = launchers[-1 if "kv_consumer" in script else 0]  # a prefill node's comes first
    sizes = (re.search(rf"--{name}-size (\d+)", found) for name in ("dp", "tp"))
    return {place: size[1] if size else "1" for place, size in zip("37", sizes, strict=True)} | {"4": "0"}


def _connectors_sizes(script: str) -> dict[str, str]:
    """The same two, from what the script tells its KV connector of its own side."""
    side = "decode" if "kv_consumer" in script else "prefill"
    found = re.search(rf'"{side}": *\{{\s*"dp_size": *(\d+),\s*"tp_size": *(\d*)', script)
    return {"3": found[1], "4": "0"} | ({"7": found[2]} if found[2] else {}) if found else {}


def _assign(script: str, values: dict[str, str]) -> dict[str, str]:
    exported = {}
    for is_exported, name, _, document, word in (found.groups() for found in _ASSIGNMENT.finditer(script)):
        is_quoted = word and word[0] in "'\"" and "$(" not in word
        values[name] = _expand(document or (shlex.split(word)[0] if is_quoted else word), values)
        if is_exported:
            exported[name] = values[name]
    values |= {name: re.sub("%[sd]", _ANY_NUMBER, form) for name, form in _PRINTED.findall(script)}
    return exported


def _expand(text: str, values: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda x: values.get(x[1] or x[3], x[2] or _ANY_NUMBER), text)


def _words(script: str, values: dict[str, str]) -> list[str]:
    """Up to the first line break outside quotes, or to a redirection."""
    command = re.match(r"""(?:\\ *\n|'[^']*'|"(?:\\.|[^"\\])*"|<\w+>|[^\n|&>#])*""", script, re.S)
    assert command
    text = _ARRAY.sub("", re.sub(r"\\ *\n", " ", command[0]).removesuffix(" 2"))
    words = shlex.split(text)
    return [_expand(word, values) for word in words]


def _chip(prose: str) -> str | None:
    """By the nearest heading or tab above that names one."""
    for title in reversed(_TITLE.findall(prose)):
        if chip := next((chip for chip, name in _CHIPS.items() if re.search(name, title)), None):
            return chip
    return None
