"""The inputs of a model runner's graphs: the arguments of a call, and the tensors that the runner keeps."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only
from vllm.sequence import IntermediateTensors

from ascend_compile.graph_capture.holders import Slot, SlotGuard, find_slots, memory_of, slots_to_guard
from ascend_compile.graph_capture.observer import storage_id
from ascend_compile.ops.effects import CallArgs, CallKwargs
from ascend_compile.platform import compat
from ascend_compile.platform.vllm_types import ModelRunner


def named_arguments(
    args: CallArgs, kwargs: CallKwargs, tensors_only: bool = False
) -> tuple[list[str], list[object]]:
    """The names and values of what a whole model is called with."""
    given: dict[Any, Any] = dict(enumerate(args))
    plain = tree_map_only(IntermediateTensors, lambda x: x.tensors, given | dict(kwargs))
    leaves = {f"input {keystr(path)}": value for path, value in tree_flatten_with_path(plain)[0]}
    names = sorted(
        name for name, x in leaves.items() if (isinstance(x, Tensor) if tensors_only else x is not None)
    )
    return names, [leaves[name] for name in names]


def runner_slots(runner: ModelRunner, skipped: tuple[type, ...]) -> list[Slot]:
    """Every place where the runner, its model or its drafter keeps something, outside `skipped` types."""
    drafter = getattr(compat.drafter(runner), "model", None)
    roots = [
        ("", runner),
        ("", runner.get_model()),
        *([("drafter", drafter)] if isinstance(drafter, nn.Module) else []),
        *runner.compilation_config.static_forward_context.items(),
    ]
    return find_slots(roots, skipped)


class GraphInputs:
    """Guards the tensors that the graphs were seen to read, in the places where the runner keeps them."""

    def __init__(
        self, before: Sequence[Slot], after: Sequence[Slot], read: Collection[int], sources: Iterable[Tensor]
    ) -> None:
        """`sources` are the weights whose packed copies or hoisted values the graphs read."""
        self.sources = list(sources)
        slots = slots_to_guard(before, after, {*read, *map(storage_id, self.sources)})
        self.weights = SlotGuard([slot for slot in slots if slot.is_in_module])
        """Parameters, KV caches, and whatever else a layer keeps."""
        self.buffers = SlotGuard([slot for slot in slots if not slot.is_in_module], memory_of)
        """What the runner fills at each step: tokens, positions, block tables, and the like."""
        self._freed = freed = list[object]()
        self._watches = [
            weakref.ref(slot.value.untyped_storage(), freed.append) for slot in slots if slot.is_in_module
        ]

    @property
    def has_lost_memory(self) -> bool:
        """Whether a weight's memory was freed since the last look, by any code on any thread."""
        return bool(self._freed)

    def changed_weights(self, thorough: bool) -> list[str]:
        self._freed.clear()
        return self.weights.changes(thorough) or self.weights.replaced(self.sources)
