"""Decides whether we understand a Dynamo graph well enough to compile it. Any other graph runs unchanged.

Tracing records what happens to plain tensors, and nothing else. So a graph is admitted only if each call
works on plain tensors, computes with numbers, or is listed here.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from ascend_compile.backend.job import Untraceable

_SET_GRAD = torch._C._set_grad_enabled
_ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
_ENTER_INFERENCE = torch.autograd.grad_mode._enter_inference_mode
_EXIT_INFERENCE = torch.autograd.grad_mode._exit_inference_mode
MODE_SWITCHES = (
    _SET_GRAD,
    _ENTER_AUTOCAST,
    torch.amp.autocast_mode._exit_autocast,
    _ENTER_INFERENCE,
    _EXIT_INFERENCE,
)
"""The switches whose meaning we know. Tracing leaves them out."""
_WITHOUT_EFFECT = (
    torch.Size,
    torch.sym_max,
    torch.sym_min,
    torch.sym_sum,
    torch._check,
    torch._check_is_size,
    torch._assert,
    torch._C._log_api_usage_once,
)
_CAST = "Cast the model to that dtype, and call it without autocast."
_OUTSIDE = "Switch it outside the compiled function."
_NO_GRAD = "Call the model under torch.no_grad() or torch.inference_mode()."
_ARITHMETIC = ("_operator", "math", "builtins")
_LIBRARIES_OF_MODES = ("streams", "profiler")


def admit(dynamo: GraphModule) -> None:
    """Raises Untraceable unless we may compile the graph. It reads the caller's own modes."""
    grad_mode, is_wrapped = torch.is_grad_enabled(), runs_in_inference_mode(dynamo)
    for node in dynamo.graph.nodes:
        if node.target is _SET_GRAD:
            grad_mode = node.args[0]
        elif node.target is _ENTER_AUTOCAST and False not in node.args[2:3]:
            raise Untraceable("the graph turns autocast on", _CAST)
        elif node.target is _ENTER_INFERENCE and not is_wrapped:
            raise Untraceable("the graph switches inference mode for a part of its work", _OUTSIDE)
        elif node.op.startswith("call_") and not _is_seen_by_tracing(node):
            name = getattr(node.target, "__name__", node.target)
            raise Untraceable(f"{name} uses a mode or a stream, which a compiled graph would lose", _OUTSIDE)
        for tensor in _tensors(node):
            _require_plain(node, tensor)
        if node.op.startswith("call_") and _involves_autograd(node, grad_mode and not is_wrapped):
            raise Untraceable(
                "gradients are needed; call under torch.no_grad() to compile for inference", _NO_GRAD
            )
    if grad_mode != torch.is_grad_enabled():
        raise Untraceable("the graph leaves the gradient mode changed", _OUTSIDE)


def runs_in_inference_mode(dynamo: GraphModule) -> bool:
    """Whether the graph enters inference mode for all of its work, as a decorated function does."""
    depth, is_entered = 0, False
    for node in dynamo.graph.nodes:
        if node.target is _ENTER_INFERENCE:
            if False in node.args:
                return False
            depth, is_entered = depth + 1, True
        elif node.target is _EXIT_INFERENCE:
            depth -= 1
        elif not depth and node.op.startswith("call_") and _tensors(node):
            return torch.is_inference_mode_enabled()
    return is_entered and not depth


def _is_seen_by_tracing(node: Node) -> bool:
    target: Any = node.target
    if (node.meta.get("custom") or {}).get("stream") is not None:
        return False
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).partition(".")[0] not in _LIBRARIES_OF_MODES
    if target in MODE_SWITCHES or target in _WITHOUT_EFFECT or _tensors(node, *node.all_input_nodes):
        return True
    is_a_size = isinstance(node.meta.get("example_value"), (*py_sym_types, torch.Size))
    return is_a_size or getattr(target, "__module__", None) in _ARITHMETIC


def _require_plain(node: Node, tensor: Tensor) -> None:
    if not isinstance(tensor, FakeTensor) or tensor.layout != torch.strided or tensor.is_nested:
        raise Untraceable(f"{node.name} is a sparse tensor or a tensor subclass")
    if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise Untraceable(f"{node.name} is quantised, or lazily conjugated or negated")
    if torch.amp.is_autocast_available(tensor.device.type) and torch.is_autocast_enabled(tensor.device.type):
        raise Untraceable("autocast is on", _CAST)


def _involves_autograd(node: Node, grad_mode: bool) -> bool:
    """Whether the node needs autograd, which our kernels do not support."""
    results = _tensors(node)
    gives = any(tensor.requires_grad for tensor in results)
    takes = any(tensor.requires_grad for tensor in _tensors(*node.all_input_nodes))
    if not grad_mode:
        return (gives and not takes) or node.target == "requires_grad_"
    is_a_write = node.meta.get("example_value") is None
    return gives or (takes and is_a_write)


def _tensors(*nodes: Node) -> list[Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if isinstance(value, Tensor)]
