"""The settings that users give us, and their validation."""

import difflib
import enum
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ascend_compile.files import InputError

EXECUTORS = ("aclgraph", "torchair")


class OptionError(InputError):
    """A setting that we cannot understand."""


class SelfCheck(enum.Enum):
    """How a kernel earns its place. The values are those of the option `self_check`."""

    RUN = True
    OFF = False
    """Only confirmed kernels are used, untried."""
    TRUST = "trust"
    """Every kernel counts as passed. It is for counting launches where nothing is computed."""
    TIME = "time"
    """The same for results, but a kernel must win its race. An estimate then counts what a server keeps."""


@dataclass(frozen=True)
class Options:
    """Our options, validated. docs/settings.md describes each."""

    level: int = 2
    disable: frozenset[str] = frozenset()
    dump_dir: Path | None = None
    cache_dir: Path | None = None
    check: bool = False
    self_check: SelfCheck = SelfCheck.RUN
    executor: str = "aclgraph"
    max_graphs: int | None = None
    max_graph_bytes: int | None = None
    enable: frozenset[str] = frozenset()
    capture_fusion: bool = True

    def __post_init__(self) -> None:
        vars(self)["self_check"] = SelfCheck(self.self_check)  # a bare False must not pass for TRUST

    @classmethod
    def parse(cls, given: Mapping[str, object], rules: Collection[str]) -> "Options":
        """Validate `given`, whose values are Python objects or text from a command line."""
        if not isinstance(given, Mapping):
            raise OptionError(f"ascend_compile's options must be NAME=VALUE pairs, not {given!r}")
        values = {}
        for name, value in given.items():
            _require_known("option", name, [field.name for field in fields(cls)])
            if value is not None:
                values[name] = _parse_value(name, value, rules)
        return cls(**values)

    def as_json(self) -> dict[str, object]:
        def plain(value: object) -> Any:
            if isinstance(value, frozenset):
                return sorted(value)
            if isinstance(value, SelfCheck):
                return value.value
            return str(value) if isinstance(value, Path) else value

        return {name: plain(value) for name, value in vars(self).items()}


def _parse_value(name: str, value: object, rules: Collection[str]) -> Any:
    match name:
        case "level":
            return _integer(name, value, range(4), "0, 1, 2 or 3")
        case "max_graphs" | "max_graph_bytes":
            return _integer(name, value, range(1, 2**63), "a positive whole number")
        case "disable" | "enable":
            return _rule_names(name, value, rules)
        case "dump_dir" | "cache_dir":
            if not isinstance(value, str | os.PathLike) or value == "":
                raise OptionError(f"option {name} must be a folder's path, not {value!r}")
            return Path(value).expanduser().absolute()
        case "executor":
            _require_known("executor", value, EXECUTORS)
            return value
        case "self_check":
            return SelfCheck(value if value in ("trust", "time") else _boolean(name, value))
        case _:
            return _boolean(name, value)


def _integer(name: str, value: Any, allowed: range, description: str) -> int:
    if not str(value).isdecimal() or int(value) not in allowed:
        raise OptionError(f"option {name} must be {description}, not {value!r}")
    return int(value)


def _boolean(name: str, value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "false", "1", "0"):
        raise OptionError(f"option {name} must be true or false, not {value!r}")
    return text in ("true", "1")


def _rule_names(option: str, value: object, rules: Collection[str]) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        raise OptionError(f"option {option} must be a list of rule names, not {value!r}")
    for name in names:
        _require_known("rule", name, rules)
    return frozenset(names)


def _require_known(kind: str, name: object, valid: Collection[str]) -> None:
    if not isinstance(name, str) or name not in valid:
        (nearest,) = difflib.get_close_matches(str(name), valid, n=1, cutoff=0)
        raise OptionError(
            f"unknown {kind} {name!r}; did you mean {nearest!r}? Valid: {', '.join(sorted(valid))}"
        )
