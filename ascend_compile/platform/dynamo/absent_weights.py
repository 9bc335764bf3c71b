"""Finds the inputs of a piece that stand in for the weight of a norm that has none, as Gemma 4's V norm.

`npu_rms_norm` needs a weight, so vllm-ascend passes it a buffer of ones. We go by how the model declares the
norm, and never by a tensor's values, which an update could change.
"""

from torch import nn
from torch.fx import Graph
from vllm.model_executor.layers.layernorm import RMSNorm

from ascend_compile.fx.nodes import input_name, placeholders


def absent_weights(graph: Graph, model: nn.Module | None) -> list[int]:
    """Their positions. A graph from vLLM's AOT cache says no more of an input than Dynamo's name for it."""
    return [
        i
        for i, node in enumerate(placeholders(graph))
        if model is not None
        and node.name.endswith("_buffers_weight_")
        and _has_no_weight(model, input_name(node).removesuffix(".weight"))
    ]


def _has_no_weight(model: nn.Module, path: str) -> bool:
    """The path starts at the compiled module, which may be anywhere in the model, so all that fit count."""
    modules = model.named_modules(remove_duplicate=False)
    found = [module for name, module in modules if f".{name}".endswith(f".{path}")]
    return bool(found) and all(isinstance(norm, RMSNorm) and not norm.has_weight for norm in found)
