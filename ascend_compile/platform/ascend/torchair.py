"""`executor=torchair` under vllm-ascend. Nothing else needs its compiler, which a release may drop."""

import copy

from torch.fx import GraphModule

from ascend_compile.platform.vllm_types import CompileRange, Method, VllmConfig


def aclgraph_backend(vllm_config: VllmConfig, tokens: CompileRange) -> Method:
    """torchair's aclgraph mode, as vllm-ascend sets it up: it optimises a graph, which vLLM captures."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.compilation.compiler_interface import npugraph_ex_compile

    switches = copy.copy(get_ascend_config().ascend_compilation_config)
    switches.enable_static_kernel &= switches.enable_npugraph_ex  # or else the worker builds them

    def backend(graph: GraphModule, fakes: list[object]) -> Method:
        return npugraph_ex_compile(graph, fakes, {}, vllm_config, switches, tokens)[0]

    return backend
