"""vllm-ascend's compiler, set up without an engine, and the patterns and passes that it has."""

import importlib
import inspect
import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from ascend_compile.platform.ascend.integration import load_kernels
from tools.null_npu.log import LaunchLog, kernels
from tools.null_npu.models import write_model


def declared_in_passes(base):
    """The classes in `vllm_ascend.compilation.passes` that derive from `base` and can be made, by name."""
    from vllm_ascend.compilation import passes

    names = (module.name for module in pkgutil.walk_packages(passes.__path__, f"{passes.__name__}."))
    return {
        kind.__name__: kind
        for module in map(importlib.import_module, names)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, base) and kind.__module__ == module.__name__ and not inspect.isabstract(kind)
    }


def vllm_ascend_patterns():
    import vllm_ascend.ops.linear  # noqa: F401
    from vllm_ascend.compilation.passes.base_pattern import BasePattern

    return declared_in_passes(BasePattern)


def model_config(folder):
    from vllm.config import ModelConfig, VllmConfig

    model = ModelConfig(str(write_model("qwen3", folder / "model")), skip_tokenizer_init=True)
    return VllmConfig(model_config=model)


@dataclass
class Ran:
    results: list
    launches: list


def run(function, args):
    """The second call, which we capture. A capture logs its launches, and a replay does not."""
    function(*args)
    torch.npu.synchronize()
    folder = Path(os.environ["NULL_NPU_LOG"])
    before = len(LaunchLog.read(folder).lines)
    results = function(*args)
    torch.npu.synchronize()
    log = LaunchLog(LaunchLog.read(folder).lines[before:])
    launches = [name for name in kernels((log.graphs() or [log.lines])[0]) if "Synchronize" not in name]
    return Ran([result.cpu() for result in tree_leaves(results)], launches)


class Stock:
    """Lives in a process with a simulated NPU, because npugraph_ex keeps its patterns in a global."""

    def __init__(self, folder):
        import torch_npu  # noqa: F401
        from vllm_ascend.ascend_config import init_ascend_config

        os.chdir(folder)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.npu.set_device(0)
        self.config = model_config(folder)
        self.settings = init_ascend_config(self.config).ascend_compilation_config
        load_kernels()
        self.patterns = vllm_ascend_patterns()
        self.own_patterns = self._npugraph_ex_patterns()
        """npugraph_ex's own, as entries of Inductor's matcher."""

    def compile(self, function):
        from vllm.config.utils import Range
        from vllm_ascend.compilation.compiler_interface import npugraph_ex_compile

        def backend(graph, inputs):
            return npugraph_ex_compile(graph, inputs, {}, self.config, self.settings, Range(1, 64))[0]

        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def patterns_in(self, function, args):
        """The ids of npugraph_ex's own patterns that match in the function's ATen graph."""
        from torch._inductor.pattern_matcher import is_match
        from torch.fx.experimental.proxy_tensor import make_fx

        trace = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")
        # A cast is one op on an NPU and another elsewhere, and there are patterns for both.
        graphs = [trace(*(arg.to(device) for arg in args)).graph for device in ("npu", "cpu")]
        for graph in graphs:
            graph.eliminate_dead_code()
        nodes = [node for graph in graphs for node in graph.nodes]
        return {
            id(entry) for entry in self.own_patterns for node in nodes if is_match(entry.pattern.match(node))
        }

    def _npugraph_ex_patterns(self):
        self.compile(lambda x: x.sin())(torch.ones(1).npu())  # it registers them at its first graph
        from npugraph_ex.patterns.pattern_util import pattern_pass_manager

        entries = pattern_pass_manager.pass_dict.patterns.values()
        return list({id(entry): entry for group in entries for entry in group}.values())
