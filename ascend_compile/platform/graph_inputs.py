"""The inputs of a FULL graph. Its replay takes no arguments, so we look for them where vLLM keeps them."""

import functools
import operator
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only
from vllm.sequence import IntermediateTensors

from ascend_compile.graph_capture.inputs import FrozenInputs, address
from ascend_compile.graph_capture.watch import storage_id
from ascend_compile.platform import compat

_Place = tuple[str, Any, Any]
"""A name, a dict or list, and a key into it."""
_OWNERS = (
    "model_state",
    "model_state.rope_state",
    "model_state.encoder_runner",
    "speculator",
    "speculator.input_buffers",
)


def named_arguments(
    args: Any, kwargs: dict[str, Any], tensors_only: bool = False
) -> tuple[list[str], list[Any]]:
    """The names and values of what a whole model is called with."""
    given: dict[Any, Any] = dict(enumerate(args))
    plain = tree_map_only(IntermediateTensors, lambda x: x.tensors, given | kwargs)
    leaves = {f"input {keystr(path)}": value for path, value in tree_flatten_with_path(plain)[0]}
    names = sorted(
        name for name, x in leaves.items() if (isinstance(x, Tensor) if tensors_only else x is not None)
    )
    return names, [leaves[name] for name in names]


class Buffers:
    """The runner's per-step buffers: tokens, positions, block tables, slots, and the like."""

    def __init__(self, runner: Any, used: Collection[int]) -> None:
        self._runner = runner
        self._names = [name for name, _ in self._find()]
        self._others = [place for name, owner in _owners(runner) for place in _places(name, owner, used)]
        self._frozen = FrozenInputs([*self._names, *(name for name, _, _ in self._others)], self._values())

    def changes(self) -> list[str]:
        return self._frozen.changes(self._values())

    def _values(self) -> list[Any]:
        now = dict(self._find())
        # Each step may leave a slice of another shape in these places, so only their memory must stay.
        others = (holder.get(key) for _, holder, key in self._others)
        return [*map(now.get, self._names), *(x if x is None else storage_id(x) for x in others)]

    def _find(self) -> Iterator[tuple[str, Tensor]]:
        runner = self._runner
        for name, value in vars(runner.input_buffers).items():
            if isinstance(value, Tensor) and value.device.type == runner.device.type:
                yield f"input_buffers.{name}", value
        for i, table in enumerate(runner.block_tables.input_block_tables):
            yield f"block_tables.input_block_tables[{i}]", table
        yield "block_tables.slot_mappings", runner.block_tables.slot_mappings
        yield "cudagraph_manager.hidden_states", runner.cudagraph_manager.hidden_states
        for name, value in getattr(runner.intermediate_tensors, "tensors", {}).items():
            yield f"intermediate_tensors[{name!r}]", value


def _owners(runner: Any) -> Iterator[tuple[str, Any]]:
    """What else holds buffers, in the engines that have it."""
    for path in _OWNERS:
        if owner := functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), runner):
            yield path, owner


class ModelState:
    """Weights, buffers, KV caches, and any other tensor of a module that the graphs were seen to use."""

    def __init__(self, runner: Any, used: Collection[int]) -> None:
        drafter = getattr(compat.drafter(runner), "model", None)
        named = (
            *runner.compilation_config.static_forward_context.items(),
            *(drafter.named_modules(prefix="drafter") if isinstance(drafter, nn.Module) else ()),
            *runner.get_model().named_modules(),
        )
        modules = {id(module): (name, module) for name, module in named}
        self._places = [place for name, module in modules.values() for place in _places(name, module, used)]
        self._getters, self._keys = (
            [holder.get for _, holder, _ in self._places],
            [key for *_, key in self._places],
        )
        self._tensors = self._values()
        self._frozen = FrozenInputs([name for name, _, _ in self._places], self._tensors)
        self._addresses = list(map(address, self._tensors))

    def changes(self, thorough: bool) -> list[str]:
        """Unless `thorough`, only a new tensor or address prompts a look at shapes, strides and dtypes."""
        # This runs often, so each loop is in C. What is derived from a weight belongs to that tensor.
        now = self._values()
        if (
            not thorough
            and all(map(operator.is_, now, self._tensors))
            and list(map(address, now)) == self._addresses
        ):
            return []
        pairs = zip(self._places, self._tensors, now, strict=True)
        return self._frozen.changes(now) or [
            f"{place[0]} is a new tensor" for place, a, b in pairs if a is not b
        ]

    def _values(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys))


class _Item:
    """Looks into a list that may itself be replaced, as a layer's KV caches are."""

    def __init__(self, holder: dict[str, Any], name: str) -> None:
        self._holder, self._name = holder, name

    def get(self, index: int) -> Any:
        items = self._holder.get(self._name)
        return items[index] if isinstance(items, list | tuple) and index < len(items) else None


def _places(prefix: str, module: Any, used: Collection[int]) -> Iterator[_Place]:
    attributes = vars(module)
    for holder in attributes.get("_parameters", {}), attributes.get("_buffers", {}), attributes:
        for key, value in holder.items():
            name = f"{prefix}.{key}".lstrip(".")
            # Other attributes may be scratch, which a layer is free to replace.
            always = holder is not attributes or key == "kv_cache"
            if isinstance(value, Tensor) and (always or storage_id(value) in used):
                yield name, holder, key
            elif isinstance(value, list | tuple):
                for i, item in enumerate(value):
                    if isinstance(item, Tensor) and (always or storage_id(item) in used):
                        yield f"{name}[{i}]", _Item(holder, key), i
