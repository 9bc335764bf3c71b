"""Finds where a program keeps the tensors that its graphs read, and notices when one of them is replaced.

A graph reads addresses. It goes stale when the attribute, list or dict from which the capture took a tensor
comes to hold other memory, because an eager run would then read that memory instead.
"""

import collections
import logging
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ascend_compile.graph_capture.inputs import FrozenInputs, address, signature
from ascend_compile.graph_capture.observer import storage_id

_PLAIN = (str, bytes, int, float, type(None))
_HOLD_NO_TENSORS = (type, types.FunctionType, types.MethodType, logging.Logger, fx.GraphModule)
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True, eq=False)
class Slot:
    """One attribute, list item or dict entry, with the value that it held when it was found."""

    name: str
    value: Any
    parent: "Slot | None" = None
    key: Any = None
    is_in_module: bool = False

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.parent.value if self.parent else self.value), self.key

    def now(self) -> object:
        """What the same path from its root leads to now, or None."""
        if not self.parent:
            return self.value
        try:
            return _items(self.parent.now())[self.key]
        except (LookupError, TypeError):
            return None

    def path(self) -> Iterator["Slot"]:
        """This slot and those that lead to it, less the root."""
        if self.parent:
            yield self
            yield from self.parent.path()


def find_slots(roots: Iterable[tuple[str, object]], skipped: tuple[type, ...] = ()) -> list[Slot]:
    """Every slot that the named roots lead to, and the global tensors of the code that was met on the way."""
    pending = collections.deque(
        Slot(name, value, is_in_module=isinstance(value, nn.Module)) for name, value in roots
    )
    seen, found, sources = {id(slot.value) for slot in pending}, [], set[str]()
    while pending:
        parent = pending.popleft()
        sources.update(kind.__module__ for kind in type(parent.value).__mro__)
        items = _items(parent.value)
        for key, value in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if isinstance(value, Tensor) or _may_hold_tensors(value, skipped):
                is_in_module = parent.is_in_module or isinstance(value, nn.Module)
                found.append(slot := Slot(_name(parent, key), value, parent, key, is_in_module))
                if not isinstance(value, Tensor) and id(value) not in seen:
                    seen.add(id(value))
                    pending.append(slot)
    for source in (Slot(name, sys.modules[name]) for name in sorted(sources) if name in sys.modules):
        tensors = {key: value for key, value in vars(source.value).items() if issubclass(type(value), Tensor)}
        found += [Slot(_name(source, key), value, source, key) for key, value in tensors.items()]
    return found


def slots_to_guard(before: Sequence[Slot], after: Sequence[Slot], read: Collection[int]) -> list[Slot]:
    """The slots through which the graphs reach the storages that they `read`, from either side of a capture.

    A capture runs steps, so a slot that it sets is one that any step may set, such as this batch's slice of a
    buffer. Such a slot counts only where it alone holds the memory, as for a buffer that is made on first
    use.
    """
    old = {slot.place: slot.value for slot in before}

    def is_settled(slots: Iterable[Slot]) -> bool:
        return all(old.get(slot.place) is slot.value for slot in slots)

    tensors = [slot for slot in after if _is_dense(slot.value) and storage_id(slot.value) in read]
    settled = [slot for slot in tensors if is_settled(slot.path())]
    held = {storage_id(slot.value) for slot in settled}
    made_on_first_use = [
        slot
        for slot in tensors
        if storage_id(slot.value) not in held and slot.place not in old and is_settled(list(slot.path())[1:])
    ]
    return settled + made_on_first_use


class SlotGuard:
    """Says which of some slots no longer hold what a graph reads."""

    def __init__(self, slots: Sequence[Slot], describe: Callable[[object], object] = signature) -> None:
        """`describe` gives what must stay the same about a slot's tensor."""
        self._slots, self._describe = slots, describe
        self._tensors = [slot.value for slot in slots]
        self._addresses = list(map(address, self._tensors))
        self._frozen = FrozenInputs([slot.name for slot in slots], map(describe, self._tensors))
        links = list(dict.fromkeys(link for slot in slots for link in slot.path()))
        self._holders = [_items(link.parent.value) for link in links if link.parent]
        self._keys, self._values = [link.key for link in links], [link.value for link in links]

    def changes(self, thorough: bool = False) -> list[str]:
        """Unless `thorough`, only a new object or address prompts a look at shapes, strides and dtypes."""
        if not thorough and self._is_untouched():
            return []
        return self._frozen.changes(self._describe(slot.now()) for slot in self._slots)

    def replaced(self, tensors: Iterable[Tensor]) -> list[str]:
        """The slots that held one of these very objects, and hold another now."""
        wanted = set(map(id, tensors))
        slots = [] if self._is_untouched() else [slot for slot in self._slots if id(slot.value) in wanted]
        return [f"{slot.name} is a new tensor" for slot in slots if slot.now() is not slot.value]

    def _is_untouched(self) -> bool:
        """This runs at every step, so each loop is in C."""
        try:
            is_same = all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values))
        except LookupError:
            return False
        return is_same and list(map(address, self._tensors)) == self._addresses


def memory_of(value: Any) -> object:
    """Describes a buffer of which a step may keep any slice: only the storage's address has to stay."""
    if not _is_dense(value):
        return value
    return address(value) - int(value.storage_offset()) * value.element_size(), None, None, None


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _items(value: object) -> Any:
    return value if isinstance(value, dict | list | tuple) else vars(value)


def _may_hold_tensors(value: object, skipped: tuple[type, ...]) -> bool:
    kind = type(value)  # isinstance would run the code of a lazy proxy
    if issubclass(kind, (*_PLAIN, *_HOLD_NO_TENSORS, types.ModuleType, *skipped)):
        return False
    if issubclass(kind, dict | list | tuple | nn.Module):
        return True
    return bool(kind.__dictoffset__) and kind.__module__.partition(".")[0] not in ("torch", "triton")


def _name(parent: Slot, key: object) -> str:
    if isinstance(parent.value, nn.Module) and key in _MODULE_REGISTRIES:
        return parent.name
    is_attribute = not isinstance(parent.value, dict | list | tuple) or parent.key in _MODULE_REGISTRIES
    return f"{parent.name}.{key}".lstrip(".") if is_attribute else f"{parent.name}[{key!r}]"
